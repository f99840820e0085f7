"""What a verdict has found, in words."""

import math
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice

from runner.diagnostics.compare.logits import TOP
from runner.diagnostics.compare.record import Divergence
from runner.diagnostics.compare.trace import STAGES, Site
from runner.diagnostics.compare.verdict import Verdict
from runner.diagnostics.tables import table

_BAR = 12  # columns
_LEAST = 1e-8  # the error at which a bar starts; it is full at 1
_WORD = r"[\u2e80-\ud7ff]|[^\s\u2e80-\ud7ff]+\s*|\s+"  # in Chinese and Japanese, a character
_CONTEXT, _MOST_CHANGES = 5, 20  # words round each change to a text, and changes shown


def explain(verdict: Verdict, charted: bool = True) -> Iterator[str]:
    """The weightiest first."""
    if verdict.record.failure:
        yield f"Failed: {verdict.record.failure}"
    if verdict.unknown:
        what = "has no such case" if verdict.unknown == "new" else "has another input for this case"
        yield f"The baseline {what}; --approve {verdict.case!r} takes this run as right"
        yield from [f"Its text is {verdict.record.text!r:.300}"] * bool(verdict.record.text)
    if site := verdict.culprit:
        yield _explain_module(site, verdict)
    elif verdict.compiled_only:
        yield "The logits leave tolerance only when whole graphs are compiled, as in real runs"
    elif verdict.logits_differ:
        yield "The logits differ, though no module leaves tolerance; a smaller one may show where"
    if split := verdict.split:
        yield from _explain_split(split, verdict)
    if verdict.text_unexplained:
        yield "The tokens agree and the text does not, so the fault is outside the network"
    if shift := verdict.word_shift:
        yield f"The words agree, but half of their times have moved by {shift:.2f} s or more"
    yield from text_diff(verdict)
    if charted and verdict.modules and not verdict.passed:
        yield ""
        yield from _chart(verdict)


def text_diff(verdict: Verdict) -> list[str]:
    """A line for each change, as `git diff --word-diff` marks them."""
    if not (verdict.text_differs and verdict.reference):
        return []
    texts = verdict.reference.text, verdict.record.text
    old, new = (re.findall(_WORD, text or "") for text in texts)
    lines = []
    for group in islice(
        SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT), _MOST_CHANGES
    ):
        line = ""
        for kind, *edges in group:
            before, after = "".join(old[edges[0] : edges[1]]), "".join(new[edges[2] : edges[3]])
            marked = f"[-{before}-]" * bool(before) + f"{{+{after}+}}" * bool(after)
            line += before if kind == "equal" else marked
        lines.append("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))
    return lines


def figure(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return "NaN"
    return f"{value:.1e}" if 0 < value < 0.01 else f"{value:.2g}"


def _explain_module(site: Site, verdict: Verdict) -> str:
    place = f"{site.module} ({site.operation}), in {site.stage}"
    if site not in verdict.modules:
        return f"It failed at {place}"
    if verdict.exceeds_alone(site):
        error, gain, _ = verdict.record.alone[site]
        how = f"error {figure(error)} and gain {gain:.2f}, on the reference's input"
    elif verdict.exceeds_in_turn(site):
        how = f"error {figure(verdict.modules[site])}"
    else:
        how = f"it gives {figure(verdict.rescaled[site])} times as much as it should"
    return f"First module out of tolerance: {place}; {how}"


def _explain_split(split: Divergence, verdict: Verdict) -> Iterator[str]:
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
    if verdict.logits_differ or (split.explained and not verdict.passed):
        yield margin
    elif split.near_tie:
        yield f"{margin}: a near-tie, tipped by an error within tolerance"
    elif split.explained:
        yield f"{margin}: no near-tie, but an error within tolerance can tip this choice"
    else:
        yield f"{margin}: the logits do not explain it, so the fault is in choosing the token"


def _chart(verdict: Verdict) -> list[str]:
    """The worst error in each block, or in each module outside them, on a log scale."""
    layers: dict[str, dict[str, tuple[bool, float]]] = {}
    for site, error in verdict.modules.items():
        block = re.match(r".*blocks\.\d+", site.module)
        worst = layers.setdefault(block[0] if block else site.module, {})
        own = verdict.exceeds(site), error
        if site in verdict.record.alone:  # which shows where an error is made, not where it spreads
            over = verdict.exceeds_alone(site) or site == verdict.culprit
            own = over, verdict.record.alone[site].error
        worst[site.stage] = max(worst.get(site.stage, own), own)
    rows = [
        [name, *(_bar(*worst[stage]) if stage in worst else "" for stage in STAGES)]
        for name, worst in layers.items()
    ]
    return table([["worst error in", *STAGES], *rows])


def _bar(over: bool, error: float) -> str:
    share = 1 - math.log(min(max(error, _LEAST), 1)) / math.log(_LEAST)
    bar = ("█" if over else "░") * round(share * _BAR)
    return f"{bar:<{_BAR}} {figure(error)}{' !' * over}"
