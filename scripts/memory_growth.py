"""Pipe long 48 kHz stereo through `runner whisper`, and report peak memory and time by length.

    python scripts/memory_growth.py [--minutes 24 240] [options for runner whisper]

The audio is faint hiss, with the sample recording every two minutes. Exits with 1 if the longest
run's peak is over 15% above the shortest's, or if speech is missing from a transcript.
"""

import argparse
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

SAMPLE = Path(__file__).parents[1] / "samples" / "hello.wav"
RATE = 48_000
PIECE, SPEECH_EVERY = 10, 120  # seconds
ALLOWED_GROWTH = 0.15
UNKNOWN = 0xFFFFFFFF  # the sizes that ffmpeg writes to a pipe
HEADER = struct.pack(
    "<4sI8sIHHIIHH4sI",
    b"RIFF",
    UNKNOWN,
    b"WAVEfmt ",
    16,
    1,
    2,
    RATE,
    4 * RATE,
    4,
    16,
    b"data",
    UNKNOWN,
)


class Run(NamedTuple):
    peak_mb: float
    wall_s: float
    cpu_s: float
    heard: int  # times that the sample's last word is in the transcript
    spoken: int


def pieces() -> tuple[bytes, bytes]:
    """A stretch of hiss, and the same with speech."""
    hiss = np.random.default_rng(0).normal(0, 0.001, (PIECE * RATE, 2))
    samples, rate = soundfile.read(SAMPLE)
    speech = soxr.resample(samples, rate, RATE)
    spoken = hiss + 0.8 * np.pad(speech, (0, len(hiss) - len(speech)))[:, None]
    return (hiss * 32767).astype("<i2").tobytes(), (spoken * 32767).astype("<i2").tobytes()


def measure(minutes: int, options: list[str]) -> Run:
    hiss, speech = pieces()
    starts = range(0, minutes * 60, PIECE)
    command = [str(Path(sys.executable).with_name("runner")), "whisper", "-", "--quiet", *options]
    with tempfile.TemporaryFile() as transcript:
        began = time.monotonic()
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=transcript)
        assert process.stdin
        with process.stdin as pipe:
            pipe.write(HEADER)
            for start in starts:
                pipe.write(hiss if start % SPEECH_EVERY else speech)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall_s = time.monotonic() - began
        if process.returncode:
            sys.exit("runner failed")
        transcript.seek(0)
        heard = transcript.read().lower().count(b"computer")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)  # bytes
    spoken = sum(start % SPEECH_EVERY == 0 for start in starts)
    return Run(peak / 1e6, wall_s, usage.ru_utime + usage.ru_stime, heard, spoken)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--minutes", type=int, nargs="+", default=[24, 240])
    arguments, options = parser.parse_known_args()
    runs = []
    print("minutes  peak MB  wall s   CPU s  CPU s/hour  phrases")
    for minutes in sorted(arguments.minutes):
        runs.append(run := measure(minutes, options))
        times = f"{run.wall_s:7.1f} {run.cpu_s:7.1f} {run.cpu_s * 60 / minutes:11.1f}"
        print(f"{minutes:7} {run.peak_mb:8.0f} {times}  {run.heard}/{run.spoken}", flush=True)
    growth = runs[-1].peak_mb / runs[0].peak_mb - 1
    print(f"peak memory: {growth:+.1%}")
    return int(growth > ALLOWED_GROWTH or any(run.heard < run.spoken for run in runs))


if __name__ == "__main__":
    sys.exit(main())
