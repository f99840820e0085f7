"""Holding `bench`'s figures to earlier ones, on a machine whose noise has to be allowed for.

A baseline has the runs of several processes. A figure fails only if its best run, after more
processes have had a try, is still too far behind the baseline's worst.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.diagnostics import target_name
from runner.diagnostics.bench import spread
from runner.errors import InputError
from runner.files import atomic_write

FORMAT, VERSION = "runner-speed", 1
MAX_BYTES = 16 << 20
SAVED_PROCESSES = 3  # one process differs from the next by more than its own runs do
MOST_PROCESSES = 5  # that try to reach the baseline
# Each figure, and the power that turns it into a time.
FIGURES = {
    "real_time_factor": 1,
    "encode_s_per_window": 1,
    "prefill_tokens_per_s": -1,
    "decode_tokens_per_s": -1,
}

Result = dict[str, Any]  # one backend's, from `bench`
Measure = Callable[[], Result]


def for_baseline(measure: Measure) -> Result:
    result = measure()
    for _ in range(SAVED_PROCESSES - 1):
        result = result if result["failure"] else _pooled(result, measure())
    return result


def judged(measure: Measure, earlier: list[Result], max_slowdown: float) -> Result:
    """With a `gate`, whose `passed` is None if there is nothing to hold it to."""
    result = measure()
    if result["failure"]:
        return result
    name = target_name(result)
    same = (each for each in earlier if target_name(each) == name)
    if (baseline := next(same, None)) is None:
        return result | {"gate": {"passed": None, "note": f"the baseline has no {name}"}}
    if baseline["machine"] != result["machine"]:
        note = f"the baseline is from another machine ({baseline['machine']})"
        return result | {"gate": {"passed": None, "note": note}}
    for _ in range(MOST_PROCESSES - 1):
        if result["failure"] or _gate(result, baseline, max_slowdown)["passed"]:
            break
        result = _pooled(result, measure())
    return result if result["failure"] else result | {"gate": _gate(result, baseline, max_slowdown)}


def _gate(result: Result, baseline: Result, max_slowdown: float) -> dict[str, Any]:
    figures = {}
    for name in FIGURES.keys() & result.keys() & baseline.keys():
        now, then = (
            [run ** FIGURES[name] for run in each[name]["runs"]] for each in (result, baseline)
        )
        usual = spread(then)["median"]
        figures[name] = {
            "slowdown": spread(now)["median"] / usual - 1,
            "noise": max(then) / usual - 1,
            "passed": min(now) <= max(then) * (1 + max_slowdown),
        }
    passed = all(figure["passed"] for figure in figures.values())
    return {"passed": passed, "figures": dict(sorted(figures.items()))}


def _pooled(first: Result, more: Result) -> Result:
    figures = (name for name, value in more.items() if isinstance(value, dict))
    return more | {name: spread(first[name]["runs"] + more[name]["runs"]) for name in figures}


def save(path: str, family: str, work: dict[str, Any], results: list[Result]) -> None:
    document = {"format": FORMAT, "version": VERSION, "family": family, "work": work}
    with atomic_write(path) as file:
        file.write(json.dumps(document | {"backends": results}, indent=1).encode() + b"\n")


def read(path: str) -> dict[str, Any]:
    """Its `family`, the `work` that was timed, and the results of its `backends`."""
    try:
        with Path(path).open("rb") as file:
            document = json.loads(file.read(MAX_BYTES))
        if document["format"] != FORMAT:
            raise ValueError
        if document["version"] != VERSION:
            raise InputError(
                f"{path} is a speed baseline of version {document['version']!r:.20}; upgrade runner"
            )
        _check(document)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{path} is not a speed baseline, or not a whole one; `runner bench --save` writes one"
        ) from error
    return dict(document)


def _check(document: dict[str, Any]) -> None:
    texts, results = [document["family"]], document["backends"]
    if not (isinstance(document["work"], dict) and isinstance(results, list) and results):
        raise ValueError
    for result in results:
        texts += [result["backend"], result["precision"], result["machine"]]
        series = [result[name]["runs"] for name in FIGURES if name in result]
        if not (
            series
            and all(series)
            and all(1e-12 < float(run + 0) < math.inf for runs in series for run in runs)
        ):
            raise ValueError
    if not all(isinstance(text, str) for text in texts):
        raise ValueError
