"""A comparison as text, JSON or JUnit XML."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from runner.diagnostics.compare.comparison import Comparison
from runner.diagnostics.compare.logits import TOP
from runner.diagnostics.compare.record import Split
from runner.diagnostics.compare.trace import STAGES
from runner.diagnostics.compare.verdict import Verdict
from runner.diagnostics.tables import table

_BAR = 12  # columns
_LEAST = 1e-8  # the error at which a bar starts; it is full at 1
_SPEEDS = {
    "prefill_tokens_per_s": "prefill {:,.0f} tokens/s",
    "decode_tokens_per_s": "decode {:,.1f} tokens/s",
    "real_time_factor": "real-time factor {:.3g}",
}


def as_text(result: Comparison) -> str:
    rows = [["backend", "result", "tokens", "logit error", "tolerance", "mean KL", "speed"]]
    devices = {}
    if result.reference:
        record = result.reference.record
        role = "baseline" if result.stored else "reference"
        count = sum(len(sequence.tokens) for sequence in record.sequences)
        rows.append([record.name, role, str(count), "", "", "", _speed(record.speed)])
        devices[role if result.stored else record.setup["backend"]] = record.setup["device"]
    for verdict in result.verdicts:
        record = verdict.record
        agreement = {True: "agree", False: "differ", None: ""}[_tokens_agree(verdict)]
        allowed = verdict.tolerance.logits if verdict.tolerance else None
        figures = map(_figure, (verdict.logit_error, allowed, verdict.kl_mean))
        status = verdict.status if verdict.passed else verdict.status.upper()
        rows.append([record.name, status, agreement, *figures, _speed(record.speed)])
        if "device" in record.setup:
            devices[record.setup["backend"]] = record.setup["device"]
    heading = [f"{result.family} {result.model}", *(f"{a}: {b}" for a, b in devices.items())]
    parts = [heading + [f"note: {note}" for note in result.notes], table(rows)]
    for verdict in result.verdicts:
        if lines := list(_explain(verdict)):
            parts.append([verdict.record.name, *(f"  {line}".rstrip() for line in lines)])
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def as_json(result: Comparison) -> str:
    reference = None
    if result.reference:
        record = result.reference.record
        reference = record.setup | {
            "from_baseline": result.stored,
            "speed": record.speed,
            "tokens": [token for sequence in record.sequences for token in sequence.tokens],
        }
    document = {
        "version": 1,
        "family": result.family,
        "model": result.model,
        "passed": result.passed,
        "notes": result.notes,
        "reference": reference,
        "backends": list(map(_fields, result.verdicts)),
    }
    return json.dumps(document, allow_nan=False) + "\n"


def as_junit(result: Comparison) -> str:
    """A test case a backend. A difference is a failure; a crash or a NaN is an error."""
    cases = list(result.verdicts)
    if result.reference and not result.stored:
        cases.insert(0, Verdict(result.reference.record))
    statuses = [verdict.status for verdict in cases]
    counts = {
        "tests": str(len(cases)),
        "failures": str(statuses.count("different")),
        "errors": str(statuses.count("failed")),
    }
    root = ElementTree.Element("testsuites", counts)
    title = f"runner compare {result.family} {result.model}"
    suite = ElementTree.SubElement(root, "testsuite", counts, name=title)
    for verdict in cases:
        group = f"runner.diagnostics.compare.{result.family}"
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=verdict.record.name)
        properties = ElementTree.SubElement(case, "properties")
        for name, value in (verdict.record.setup | verdict.record.speed).items():
            ElementTree.SubElement(properties, "property", name=name, value=str(value))
        if not verdict.passed:
            lines = list(_explain(verdict))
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


def _fields(verdict: Verdict) -> dict[str, Any]:
    record, culprit, split = verdict.record, verdict.culprit, verdict.split
    return record.setup | {
        "status": verdict.status,
        "passed": verdict.passed,
        "failure": record.failure,
        "tolerance": verdict.tolerance._asdict() if verdict.tolerance else None,
        "tokens_agree": _tokens_agree(verdict),
        "first_difference": asdict(split) if split else None,
        "logit_error": _finite(verdict.logit_error),
        "kl_mean": _finite(verdict.kl_mean),
        "kl_max": _finite(verdict.kl_max),
        "first_module": culprit._asdict() if culprit else None,
        "compiled_only": verdict.compiled_only,
        "speed": record.speed,
        "modules": [site._asdict() | {"error": _finite(e)} for site, e in verdict.modules.items()],
    }


def _tokens_agree(verdict: Verdict) -> bool | None:
    return None if verdict.record.failure else verdict.split is None


def _explain(verdict: Verdict) -> Iterator[str]:
    """The findings, the weightiest first."""
    if verdict.record.failure:
        yield f"Failed: {verdict.record.failure}"
    if site := verdict.culprit:
        place = f"{site.module} ({site.operation}), in {site.stage}"
        if site in verdict.modules:
            yield f"First module out of tolerance: {place}; error {_figure(verdict.modules[site])}"
        else:
            yield f"It failed at {place}"
    elif verdict.compiled_only:
        yield "The logits leave tolerance only when whole graphs are compiled, as in real runs"
    elif verdict.logits_differ:
        yield "The logits differ, though no module leaves tolerance; a smaller one may show where"
    if split := verdict.split:
        yield from _explain_split(split, verdict)
    if verdict.modules and not verdict.passed:
        yield ""
        yield from _chart(verdict)


def _explain_split(split: Split, verdict: Verdict) -> Iterator[str]:
    found, expected = (
        "nothing" if token is None else f"{text!r} (id {token})" if text else f"id {token}"
        for token, text in ((split.found, split.found_text), (split.expected, split.expected_text))
    )
    yield f"Token {split.index + 1} of {split.passage} is {found}, not {expected}"
    if split.found is None or split.expected is None:
        margin = "One run stopped there"
    elif split.margin is None:
        margin = f"One of them is not among the reference's {TOP} likeliest"
    else:
        margin = f"The reference's margin there is {split.margin:.3g}"
    if verdict.logits_differ:
        yield margin
    elif split.near_tie:
        yield f"{margin}: a near-tie, tipped by an error within tolerance"
    else:
        yield f"{margin}: the logits do not explain it, so the fault is in choosing the token"


def _chart(verdict: Verdict) -> list[str]:
    """The worst error in each block, or in each module outside them, on a log scale."""
    layers: dict[str, dict[str, float]] = {}
    for site, error in verdict.modules.items():
        block = re.match(r".*blocks\.\d+", site.module)
        name = block[0] if block else site.module
        worst = layers.setdefault(name, {})
        worst[site.stage] = max(worst.get(site.stage, 0), error)
    rows = [
        [name, *(_bar(worst[stage], verdict) if stage in worst else "" for stage in STAGES)]
        for name, worst in layers.items()
    ]
    return table([["worst error in", *STAGES], *rows])


def _bar(error: float, verdict: Verdict) -> str:
    share = 1 - math.log(min(max(error, _LEAST), 1)) / math.log(_LEAST)
    over = verdict.exceeds(error)
    bar = ("█" if over else "░") * round(share * _BAR)
    return f"{bar:<{_BAR}} {_figure(error)}{' !' * over}"


def _speed(speed: Mapping[str, float]) -> str:
    return ", ".join(form.format(speed[key]) for key, form in _SPEEDS.items() if key in speed)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return "NaN"
    return f"{value:.1e}" if 0 < value < 0.01 else f"{value:.2g}"


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
