"""Timing whole processes, in turns, so that a noisy machine treats them alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Mapping, Sequence

# Forked from a small process, since a child's peak memory starts at its parent's size.
_MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as report:
    print(time.perf_counter() - start, usage.ru_maxrss, file=report)
sys.exit(status != 0)
"""


def run(*command: object, environment: Mapping[str, str] | None = None) -> dict:
    """`seconds`, `peak_mb` and `output`, then the fields of the last line if that is JSON."""
    with tempfile.NamedTemporaryFile("r") as report:
        launcher = [sys.executable, "-S", "-c", _MEASURE, report.name]
        words, variables = [*launcher, *map(str, command)], {**os.environ, **(environment or {})}
        done = subprocess.run(words, capture_output=True, text=True, env=variables)
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
        seconds, peak = map(float, report.read().split())
    last = done.stdout.splitlines()[-1]
    measured = {"seconds": seconds, "peak_mb": peak / (1e6 if sys.platform == "darwin" else 977)}
    measured["output"] = done.stdout
    return measured | (json.loads(last) if last.startswith("{") else {})


def in_turns(contenders: Mapping[Hashable, Callable[[], dict]], rounds: int) -> dict:
    """Each contender's median of each figure, with the (least, greatest) under `spread`."""
    runs: dict = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(contender())
    return {name: _summary(rows) for name, rows in runs.items()}


def _summary(rows: Sequence[dict]) -> dict:
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    medians = {key: statistics.median(values) for key, values in columns.items()}
    return medians | {"spread": {key: (min(v), max(v)) for key, v in columns.items()}}


def warm(*paths: os.PathLike) -> None:
    """Read files into the page cache, so that no contender is timed on the disk."""
    for path in paths:
        for file in path.iterdir() if path.is_dir() else [path]:
            with file.open("rb", buffering=0) as stream:
                while stream.read(1 << 22):
                    pass
