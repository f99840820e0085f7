"""Plant seeded faults in both models, and count how many `runner compare` catches and places.

Each is tried against a baseline of the same backend and precision, or with `--reference` after that
live backend. It exits with 1 if the first misses a fault, or misplaces over one in twenty.
"""

import argparse
import sys
from pathlib import Path

from runner.diagnostics.compare.whisper import WhisperWorkload

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support.faults import writing  # noqa: E402
from support.mutations import Tally, try_faults  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", default="auto:float32,auto:int8,auto:int4")
    parser.add_argument("--reference", help="such as auto:float32")
    parser.add_argument("--rwkv", default="demo")
    parser.add_argument("--whisper", default="tiny")
    parser.add_argument("--counts", type=int, nargs=2, default=[60, 15], help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    clip, options = (
        {"hello": str(ROOT / "samples/hello.wav")},
        {"language": "en", "vad": False, "fallback": False},
    )
    workloads = (
        writing(given.rwkv, "The ship sailed on"),
        WhisperWorkload(given.whisper, clip, options),
    )
    everything = []
    for workload, count in zip(workloads, given.counts, strict=True):
        for target in given.backends.split(",") if count else ():
            outcomes = try_faults(workload, target, count, given.seed, given.reference)
            missed = [each.fault for each in outcomes if each.harmful and not each.placed]
            print(workload.family, target, Tally.of(outcomes), *missed[:5], sep="; ", flush=True)
            everything += outcomes
    total = Tally.of(everything)
    print("in all", total)
    sharp = total.caught == total.harmful and total.placed >= 0.95 * total.harmful
    return int(not (sharp or given.reference))


if __name__ == "__main__":
    sys.exit(main())
