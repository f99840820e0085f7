"""A reference's records as a file: JSON, with its arrays in base64, little-endian."""

import base64
import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from runner.backends.base import FLOAT32
from runner.diagnostics.compare.fingerprints import Weights
from runner.diagnostics.compare.logits import STEP, TOP
from runner.diagnostics.compare.record import Place, Record, TokenSequence
from runner.diagnostics.compare.sketch import SUMS, Sketch
from runner.diagnostics.compare.trace import Site
from runner.diagnostics.compare.workload import WHOLE, Json
from runner.errors import InputError, OutputError, UsageError
from runner.files import atomic_write

FORMAT = "runner-baseline"
VERSION = 2
MAX_BYTES = 256 << 20  # half a million tokens: 30 hours of speech
_FILES = "path", "load_state"  # in a case's source; the file has them relative to its own folder

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Case:
    """Each has its own model and setup, since it may have been approved later than the others."""

    input: Json  # these two are described in `Workload`
    source: Json
    model: str
    weights: Weights
    record: Record


@dataclass(frozen=True, eq=False)
class Baseline:
    family: str
    shared: Json
    cases: dict[str, Case]
    version: int = VERSION

    def save(self, path: str) -> None:
        """A line a key, so that a diff shows what changed."""
        folder = Path(path).absolute().parent
        head = {"format": FORMAT, "version": VERSION, "family": self.family, "options": self.shared}
        cases = (_lines(_fields(name, case, folder)) for name, case in self.cases.items())
        text = f'{{{_lines(head)},\n "cases": [{{' + "\n}, {".join(cases) + "\n}]}\n"
        if len(text) > MAX_BYTES:
            raise OutputError(f"a baseline holds at most {MAX_BYTES >> 20} MiB; use less input")
        with atomic_write(path) as file:
            file.write(text.encode())

    def matching(self, family: str, shared: Json, inputs: Mapping[str, Json]) -> "Baseline":
        """Its cases that have these inputs, under these names. With none, it is refused."""
        self._require(family, shared)
        by_input = {_canonical(case.input): case for case in self.cases.values()}
        found = {}
        for name, own in inputs.items():
            named, key = self.cases.get(name), _canonical(own)
            if case := named if named and _canonical(named.input) == key else by_input.get(key):
                found[name] = case
        if not found:
            name, own = next(iter(inputs.items()))
            _require_same(own, (self.cases.get(name) or next(iter(self.cases.values()))).input)
        return replace(self, cases=found)

    def require_open_to(self, family: str, shared: Json) -> None:
        """That cases with these options can be approved."""
        if self.version == 1:
            raise UsageError("a baseline of version 1 has no separate cases; --save a new one")
        self._require(family, shared)

    def require_family(self, family: str) -> None:
        if family != self.family:
            raise UsageError(f"the baseline is for `runner compare {self.family:.20}`")

    def _require(self, family: str, shared: Json) -> None:
        self.require_family(family)
        _require_same(shared, self.shared)


def _canonical(value: Json) -> str:
    return json.dumps(json.loads(json.dumps(value)), sort_keys=True)


def _require_same(given: Json, theirs: Json) -> None:
    """Refuse another input, which could only differ."""
    ours = json.loads(json.dumps(given))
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


def _lines(fields: Json) -> str:
    return ",".join(f"\n {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())


def _fields(name: str, case: Case, folder: Path) -> Json:
    record = case.record
    return {
        "id": name,
        "input": case.input,
        "text": record.text,
        "source": _moved(case.source, lambda path: os.path.relpath(path, folder)),
        "model": case.model,
        "weights": case.weights._asdict(),
        **{
            key: vars(record)[key]
            for key in ("setup", "speed", "vocabulary", "given", "drew", "word_times")
        },
        "passages": [vars(each) | {"steps": _pack(each.steps)} for each in record.sequences],
        "modules": [
            [*site, sketch.scale, _pack(sketch.sums.astype("<f4")), sketch.own_scale]
            for site, sketch in record.modules.items()
        ],
    }


def _moved(source: Json, move: Callable[[str], str]) -> Json:
    return source | {key: move(_a(str, source[key])) for key in _FILES if source.get(key)}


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
        return _parse(document, Path(path).parent)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"the baseline {path} is damaged ({error!s:.80}); save it again"
        ) from error


def _parse(document: Json, folder: Path) -> Baseline:
    family = _a(str, document["family"])
    if document["version"] == 1:
        whole = _case(document | {"source": {}}, folder)
        setup = whole.record.setup
        # It does not name its arithmetic. Any that rounded more than float32 does is gone.
        plain = setup["precision"] == "float32" and setup.get("tf32") == "off"
        if plain or setup["backend"] == "cpu":
            setup["arithmetic"] = FLOAT32
        return Baseline(family, {}, {WHOLE: whole}, version=1)
    cases = {_a(str, each["id"]): _case(each, folder) for each in _a(list, document["cases"])}
    if not cases:
        raise ValueError("it has no cases")
    return Baseline(family, _a(dict, document["options"]), cases)


def _case(document: Json, folder: Path) -> Case:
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
        None if document.get("text") is None else _a(str, document["text"]),
        [_number(value) for value in _a(list, document.get("word_times", []))],
        bool(document.get("drew")),
        _a(str, document.get("given", "")),
    )
    weights = Weights(*(_a(str, document["weights"][key]) for key in Weights._fields))
    source = _moved(_a(dict, document["source"]), lambda path: os.path.normpath(folder / path))
    return Case(_a(dict, document["input"]), source, _a(str, document["model"]), weights, record)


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
    stage, module, operation, scale, sums, *own = _a(list, entry)
    site = Site(*(_a(str, name) for name in (stage, module, operation)))
    return site, Sketch(_unpack(sums, np.dtype("<f4"), SUMS), *map(_number, [scale, *own]))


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
