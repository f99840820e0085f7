"""A reference's record as a file: JSON, with its arrays in base64, little-endian."""

import base64
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from runner.diagnostics.compare.fingerprints import Weights
from runner.diagnostics.compare.logits import STEP, TOP
from runner.diagnostics.compare.record import Place, Record, TokenSequence
from runner.diagnostics.compare.sketch import SUMS, Sketch
from runner.diagnostics.compare.trace import Site
from runner.errors import InputError, OutputError, UsageError
from runner.files import atomic_write

FORMAT = "runner-baseline"
VERSION = 2  # version 1 had no `place` or `batch`
MAX_BYTES = 256 << 20  # half a million tokens: 30 hours of speech

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Baseline:
    family: str
    model: str
    weights: Weights
    identity: dict[str, Any]  # see `Workload.identity`
    record: Record

    def save(self, path: str) -> None:
        record = self.record
        document = {
            "format": FORMAT,
            "version": VERSION,
            "family": self.family,
            "model": self.model,
            "weights": self.weights._asdict(),
            "input": self.identity,
            "setup": record.setup,
            "speed": record.speed,
            "vocabulary": record.vocabulary,
            "passages": [vars(each) | {"steps": _pack(each.steps)} for each in record.sequences],
            "modules": [
                [*site, sketch.scale, _pack(sketch.sums.astype("<f4"))]
                for site, sketch in record.modules.items()
            ],
        }
        # A line a key, so that a diff shows what changed.
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        if len(text) > MAX_BYTES:
            raise OutputError(f"a baseline holds at most {MAX_BYTES >> 20} MiB; use less input")
        with atomic_write(path) as file:
            file.write(text.encode())

    def require(self, family: str, identity: dict[str, Any]) -> None:
        """Refuse another input, which could only differ."""
        if family != self.family:
            raise UsageError(f"the baseline is for `runner compare {self.family:.20}`")
        ours, theirs = json.loads(json.dumps(identity)), self.identity
        if changed := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            named = (
                f"another {key.replace('_', ' '):.40}"
                if key in ("prompt", "audio", "load_state")
                else f"{key:.40} {theirs.get(key, 'left out')!s:.40}"
                for key in changed[:4]
            )
            raise UsageError(
                f"the baseline was made from a different input ({', '.join(named)}); "
                "give the same input and options, or --save a new one"
            )


def read_baseline(path: str) -> Baseline:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    try:
        document = json.loads(data) if len(data) <= MAX_BYTES else None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a baseline, or not a whole one; --save writes one")
    if document.get("version") not in (1, VERSION):
        raise InputError(
            f"{path} is a baseline of version {document.get('version')!r:.20}, and this runner "
            f"reads up to version {VERSION}; upgrade runner"
        )
    try:
        return _parse(document)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"the baseline {path} is damaged ({error!s:.80}); save it again"
        ) from error


def _parse(document: dict[str, Any]) -> Baseline:
    setup = {
        key: _a(int, value) if key == "threads" else _a(str, value)
        for key, value in _a(dict, document["setup"]).items()
    }
    if not {"backend", "precision", "device"} <= setup.keys():
        raise ValueError("it does not say what made it")
    vocabulary = _a(int, document["vocabulary"])
    record = Record(
        setup,
        vocabulary,
        [_sequence(entry, vocabulary) for entry in _a(list, document["passages"])],
        dict(map(_module, _a(list, document["modules"]))),
        {key: _number(value) for key, value in _a(dict, document["speed"]).items()},
    )
    weights = Weights(*(_a(str, document["weights"][key]) for key in Weights._fields))
    family, model = _a(str, document["family"]), _a(str, document["model"])
    return Baseline(family, model, weights, _a(dict, document["input"]), record)


def _sequence(entry: Any, vocabulary: int) -> TokenSequence:
    tokens = [_a(int, token) for token in _a(list, entry["tokens"])]
    steps = _unpack(entry["steps"], STEP, len(tokens))
    listed = (steps["ids"] >= 0) & (steps["ids"] < max(vocabulary, TOP + 1))
    if not listed.all() or not all(0 <= token < vocabulary for token in tokens):
        raise ValueError("a token is outside the vocabulary")
    details = [_number(value) for value in _a(list, entry["details"])]
    place = _place(entry["place"], vocabulary) if entry.get("place") else None
    batch = _a(int, entry.get("batch", 0))
    return TokenSequence(_a(str, entry["given"]), tokens, details, place, batch, steps)


def _place(entry: Any, vocabulary: int) -> Place:
    def pair(values: Any) -> tuple[int, int]:
        first, stop = (_a(int, value) for value in _a(list, values))
        if not 0 <= first < stop:
            raise ValueError("a span is empty")
        return first, stop

    recording, channel, spans, prompt, frames, language = _a(list, entry)
    if not (spans and prompt and all(0 <= _a(int, token) < vocabulary for token in prompt)):
        raise ValueError("a window or its prompt is not whole")
    where = _a(int, recording), _a(int, channel), tuple(map(pair, spans))
    return Place(*where, tuple(prompt), frames and pair(frames), bool(language))


def _module(entry: Any) -> tuple[Site, Sketch]:
    *names, scale, sums = _a(list, entry)
    site = Site(*(_a(str, name) for name in names))
    return site, Sketch(_unpack(sums, np.dtype("<f4"), SUMS), _number(scale))


def _a(kind: type[Value], value: object) -> Value:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError("a number is not finite")
    return float(value)


def _pack(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _unpack(text: object, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    array = np.frombuffer(base64.b64decode(_a(str, text), validate=True), dtype)
    parts = [array[name] for name in dtype.names] if dtype.names else [array]
    if len(array) != count or not all(np.isfinite(part).all() for part in parts):
        raise ValueError("an array is the wrong size or not finite")
    return array
