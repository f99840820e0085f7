"""Interrupt the commands at random moments, and run them under caps on memory.

Each signal must end a command with 130 or 143 and no traceback, and `--resume` must then give the
unbroken run's files. Under a cap, a command must finish or say that memory ran out.
"""

import argparse
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile

RUNNER = str(Path(sys.executable).with_name("runner"))
SAMPLE = Path(__file__).resolve().parents[1] / "samples" / "hello.wav"
RWKV = [RUNNER, "rwkv", "--model", "demo", "--prompt", "It was", "--ignore-eos", "-n"]
PYTHON_START_S = 0.05  # before any of our code runs, a signal is the interpreter's to handle
EXIT_S = 0.05  # a process that has called exit takes no signal while the system frees its memory


def transcribing(folder: Path, output: str) -> list[str]:
    options = f"--model tiny --precision int8 --offline --format srt --resume --output-dir {output}"
    return [RUNNER, "whisper", str(folder / "in"), *options.split()]


def files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def interrupt(folder: Path, count: int, random: random.Random) -> Counter[str]:
    began = time.monotonic()
    subprocess.run(transcribing(folder, "whole"), cwd=folder, check=True)
    seconds, outcomes = time.monotonic() - began, Counter[str]()
    for index in range(count):
        command = transcribing(folder, "broken") if index % 2 else [*RWKV, "1000000"]
        number = random.choice([signal.SIGINT, signal.SIGTERM])
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, **streams) as process:
            time.sleep(PYTHON_START_S + random.random() ** 2 * (seconds if index % 2 else 1))
            process.send_signal(number)
            sent = time.monotonic()
            said = process.communicate(timeout=30)[1].strip()
        finished = process.returncode == 0 and time.monotonic() - sent < EXIT_S
        # A shell reports death by the signal, which is possible at the very end, as the same code.
        if not said and (finished or process.returncode in (128 + number, -number)):
            outcomes["had finished" if finished else "ended quietly"] += 1
        else:
            outcomes[f"WRONG: exit {process.returncode}, {said[-300:]!r}"] += 1
        if index % 8 == 7 or finished:
            subprocess.run(transcribing(folder, "broken"), cwd=folder, check=True)
            same = files(folder / "broken") == files(folder / "whole")
            outcomes["resumed alike" if same else "WRONG: resumed otherwise"] += 1
            shutil.rmtree(folder / "broken")
    return outcomes


def cap(folder: Path, megabytes: range) -> Counter[str]:
    outcomes = Counter[str]()
    for size in megabytes:
        for command in [*RWKV, "50"], transcribing(folder, f"capped-{size}"):
            script = f'ulimit -v {size}000; exec "$@"'
            done = subprocess.run(
                ["sh", "-c", script, "", *command],
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=120,
            )
            if done.returncode == 0:
                outcomes["finished"] += 1
            elif done.returncode > 0 and "memory" in done.stderr.lower():
                outcomes["out of memory"] += 1
            else:
                outcomes[
                    f"WRONG: {command[1]} in {size} MB, {done.returncode} {done.stderr[-300:]!r}"
                ] += 1
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--signals", type=int, default=200)
    parser.add_argument(
        "--caps", type=int, nargs=3, default=[60, 900, 30], metavar=("MB", "TO", "STEP")
    )
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's would be ignored
    samples, rate = soundfile.read(SAMPLE)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "in").mkdir()
        for repeats in 1, 2, 3:  # a window each
            soundfile.write(
                folder / f"in/{repeats}.flac",
                np.tile(np.pad(samples, (0, 33 * rate)), repeats),
                rate,
            )
        outcomes = interrupt(folder, given.signals, random.Random(given.seed))
        outcomes += cap(folder, range(*given.caps))
    for outcome, count in outcomes.items():
        print(count, outcome)
    return int(any(outcome.startswith("WRONG") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
