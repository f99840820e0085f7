"""A comparison as text, JSON or JUnit XML."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from runner.diagnostics.compare.comparison import Comparison
from runner.diagnostics.compare.findings import explain, figure, text_diff
from runner.diagnostics.compare.record import Record
from runner.diagnostics.compare.verdict import STATUSES, Verdict
from runner.diagnostics.tables import table

_SPEEDS = {
    "prefill_tokens_per_s": "prefill {:,.0f} tokens/s",
    "decode_tokens_per_s": "decode {:,.1f} tokens/s",
    "real_time_factor": "real-time factor {:.3g}",
}
_VERSIONS = "runner {runner}, MLX {mlx}, Python {python}, {system} {release}"


def as_text(result: Comparison) -> str:
    parts = [_heading(result), table(_backend_rows(result))]
    if suite := _is_suite(result):
        rows = [[case[0].case, *map(_status, case)] for case in zip(*result.runs, strict=True)]
        parts.append(table([["case", *(run[0].record.name for run in result.runs)], *rows]))
    for run in result.runs:
        worst = _worst(run)
        for verdict in run:
            if lines := list(explain(verdict, charted=verdict is worst)):
                title = _name(verdict, suite)
                parts.append([title, *(f"  {line}".rstrip() for line in lines)])
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def as_json(result: Comparison) -> str:
    reference = None
    if records := _reference_records(result):
        reference = records[0].setup | {
            "from_baseline": result.stored,
            "speed": records[0].speed,
            "tokens": _tokens(records),
        }
    document = {
        "version": 1,
        "family": result.family,
        "model": result.model,
        "passed": result.passed,
        "notes": result.notes,
        "reference": reference,
        "backends": list(map(_backend_fields, result.runs)),
        "cases": [
            {
                "id": case[0].case,
                "passed": all(verdict.passed for verdict in case),
                "text": case[0].reference and case[0].reference.text,
                "backends": list(map(_case_fields, case)),
            }
            for case in zip(*result.runs, strict=True)
        ],
    }
    return json.dumps(document, allow_nan=False) + "\n"


def as_junit(result: Comparison) -> str:
    """A test case for each case on each backend. A crash or a NaN is an error, not a failure."""
    verdicts = result.verdicts
    if result.reference and not result.stored:
        verdicts[:0] = (Verdict(name, case.record) for name, case in result.reference.cases.items())
    errors = sum(verdict.status == "failed" for verdict in verdicts)
    failures = sum(not verdict.passed for verdict in verdicts) - errors
    counts = {"tests": str(len(verdicts)), "failures": str(failures), "errors": str(errors)}
    root = ElementTree.Element("testsuites", counts)
    title = f"runner compare {result.family} {result.model}"
    group = f"runner.compare.{result.family}"
    suite = ElementTree.SubElement(root, "testsuite", counts, name=title)
    several = len({verdict.case for verdict in verdicts}) > 1
    for verdict in verdicts:
        name = _name(verdict, several)
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
        properties = ElementTree.SubElement(case, "properties")
        facts = {"case": verdict.case} | verdict.record.setup | verdict.record.speed
        for key, value in facts.items():
            ElementTree.SubElement(properties, "property", name=key, value=str(value))
        if not verdict.passed:
            lines = list(explain(verdict))
            kind = "error" if verdict.status == "failed" else "failure"
            ElementTree.SubElement(case, kind, message=lines[0]).text = "\n".join(lines)
    ElementTree.SubElement(suite, "system-out").text = as_text(result)
    ElementTree.indent(root)
    # XML has no way to write these characters, which a path or a driver's message may hold.
    xml = re.sub(r"[\0-\x08\x0b-\x1f\ufffe\uffff]", "?", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'


REPORTS: dict[str, Callable[[Comparison], str]] = {
    "text": as_text,
    "json": as_json,
    "junit": as_junit,
}


def _heading(result: Comparison) -> list[str]:
    setups = [
        verdict.record.setup for verdict in result.verdicts if "device" in verdict.record.setup
    ]
    devices = {}
    if records := _reference_records(result):
        first = records[0].setup
        setups += [] if result.stored else [first]
        devices["baseline" if result.stored else first["backend"]] = first["device"]
    devices |= {setup["backend"]: setup["device"] for setup in setups}
    return [
        f"{result.family} {result.model}",
        *(_VERSIONS.format(**setup) for setup in setups[:1]),
        *(f"{name}: {device}" for name, device in devices.items()),
        *(f"note: {note}" for note in result.notes),
    ]


def _backend_rows(result: Comparison) -> list[list[str]]:
    """Each backend's figures are its worst case's."""
    rows = [["backend", "result", "tokens", "logit error", "tolerance", "mean KL", "speed"]]
    if records := _reference_records(result):
        role, count = "baseline" if result.stored else "reference", str(len(_tokens(records)))
        rows.append([records[0].name, role, count, "", "", "", _speed(records[0].speed)])
    for run in result.runs:
        worst = _worst(run)
        agreement = {True: "agree", False: "differ", None: ""}[_tokens_agree(run)]
        allowed = worst.tolerance.logits if worst.tolerance else None
        figures = map(figure, (worst.logit_error, allowed, worst.kl_mean))
        record = worst.record
        rows.append([record.name, _status(worst), agreement, *figures, _speed(record.speed)])
    return rows


def _backend_fields(run: Sequence[Verdict]) -> dict[str, Any]:
    worst = _worst(run)
    record, modules = worst.record, worst.modules.items()
    alone = {site: each.error for site, each in record.alone.items()}
    return (
        record.setup
        | _fields(worst)
        | {
            "case": worst.case,
            "tokens_agree": _tokens_agree(run),
            "speed": record.speed,
            "modules": [
                site._asdict() | {"error": _finite(error), "error_alone": _finite(alone.get(site))}
                for site, error in modules
            ],
        }
    )


def _case_fields(verdict: Verdict) -> dict[str, Any]:
    named = {key: verdict.record.setup[key] for key in ("backend", "precision")}
    return named | _fields(verdict) | {"text": verdict.record.text, "diff": text_diff(verdict)}


def _fields(verdict: Verdict) -> dict[str, Any]:
    culprit, split, tolerance = verdict.culprit, verdict.split, verdict.tolerance
    return {
        "status": verdict.status,
        "passed": verdict.passed,
        "failure": verdict.record.failure,
        "tolerance": tolerance and tolerance._asdict(),
        "tokens_agree": _tokens_agree([verdict]),
        "first_difference": asdict(split) if split else None,
        "logit_error": _finite(verdict.logit_error),
        "kl_mean": _finite(verdict.kl_mean),
        "kl_max": _finite(verdict.kl_max),
        "first_module": culprit._asdict() if culprit else None,
        "compiled_only": verdict.compiled_only,
    }


def _reference_records(result: Comparison) -> list[Record]:
    return [case.record for case in result.reference.cases.values()] if result.reference else []


def _tokens(records: Sequence[Record]) -> list[int]:
    return [token for record in records for each in record.sequences for token in each.tokens]


def _is_suite(result: Comparison) -> bool:
    return any(len(run) > 1 for run in result.runs)


def _name(verdict: Verdict, suite: bool) -> str:
    return f"{verdict.case} on {verdict.record.name}" if suite else verdict.record.name


def _worst(run: Sequence[Verdict]) -> Verdict:
    return max(run, key=lambda each: (STATUSES.index(each.status), each.logit_error or 0))


def _status(verdict: Verdict) -> str:
    return verdict.status if verdict.passed else verdict.status.upper()


def _tokens_agree(run: Sequence[Verdict]) -> bool | None:
    if any(verdict.split for verdict in run if not verdict.record.failure):
        return False
    return None if any(verdict.record.failure or verdict.unknown for verdict in run) else True


def _speed(speed: Mapping[str, float]) -> str:
    return ", ".join(form.format(speed[key]) for key, form in _SPEEDS.items() if key in speed)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
