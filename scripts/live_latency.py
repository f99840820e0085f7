"""Feed a recording to `runner whisper --live` at real-time pace, and report each phrase's delay.

    python scripts/live_latency.py [--input RECORDING] [--repeat N] [options for runner whisper]

A phrase is what is printed at one time. Its delay runs from the moment its end, by the transcript's
clock, was fed in. Exits with 1 if any delay is over the limit.
"""

import argparse
import json
import statistics
import subprocess
import sys
import threading
import time
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np

from runner.audio import SAMPLE_RATE, open_audio

SAMPLE = Path(__file__).parents[1] / "samples" / "hello.wav"
SECOND = 2 * SAMPLE_RATE  # bytes
LEAD_IN = 8  # seconds of silence, more than a pipe holds: once it is written, the model is loaded
PAUSE = 3  # seconds after each playing, so that no phrase is ended by the end of the stream
PERIOD = SECOND // 50  # a microphone delivers about 20 ms at a time


def play(data: bytes, pipe: IO[bytes], began: float) -> None:
    with pipe:
        for at in range(0, len(data), PERIOD):
            time.sleep(max(began + (at + PERIOD) / SECOND - time.monotonic(), 0))
            pipe.write(data[at : at + PERIOD])
            pipe.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--input", default=SAMPLE)
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--limit", type=float, default=2.0, help="seconds (default: 2)")
    arguments, options = parser.parse_known_args()
    with open_audio(arguments.input) as audio:
        samples = np.concatenate(list(audio)).clip(-1, 1)
    data = ((samples * 32767).astype("<i2").tobytes() + bytes(PAUSE * SECOND)) * arguments.repeat

    command = [str(Path(sys.executable).with_name("runner")), "whisper", "--live", "--quiet"]
    command += ["--raw-rate", str(SAMPLE_RATE), "--format", "jsonl", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        process.stdin.write(bytes(LEAD_IN * SECOND))
        began = time.monotonic()
        threading.Thread(target=play, args=(data, process.stdin, began), daemon=True).start()
        arrivals = [(json.loads(line), time.monotonic() - began) for line in process.stdout]
    if process.returncode or not arrivals:
        sys.exit("runner failed, or heard nothing")

    delays = []
    print("  start     end  delay  text")
    for _, group in groupby(arrivals, lambda arrival: arrival[0]["seek"]):
        segments, times = zip(*group, strict=True)
        start, end = segments[0]["start"] - LEAD_IN, segments[-1]["end"] - LEAD_IN
        delays.append(times[-1] - end)
        text = "".join(segment["text"] for segment in segments)
        print(f"{start:7.2f} {end:7.2f} {delays[-1]:6.2f} {text[:70]}")
    median, worst = statistics.median(delays), max(delays)
    print(f"{len(delays)} phrases: median {median:.2f} s, worst {worst:.2f} s")
    return int(worst > arguments.limit)


if __name__ == "__main__":
    sys.exit(main())
