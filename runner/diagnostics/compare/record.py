"""What is kept of one backend's run of one case. It grows by 400 bytes a token."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from runner.diagnostics import target_name
from runner.diagnostics.compare.logits import STEP, Steps
from runner.diagnostics.compare.sketch import Sketch
from runner.diagnostics.compare.trace import Site


class Place(NamedTuple):
    """What Whisper was asked, so that any backend can be asked the same."""

    recording: int  # from 0
    channel: int
    spans: tuple[tuple[int, int], ...]  # the window's samples
    prompt: tuple[int, ...]
    frames: tuple[int, int] | None  # the audio positions attended to; None for all
    language: bool  # whether it was to name the language, and not to write


@dataclass(eq=False)
class TokenSequence:
    """Tokens that the reference chose in one go: a continuation, a window, or a language."""

    given: str  # a digest of what came before them: the prompt's ids, or the window's place
    tokens: list[int]  # with the end token, if it was chosen
    details: list[float] = field(default_factory=list)  # version 1's scores of a window
    place: Place | None = None  # Whisper's
    batch: int = 0  # Whisper's sequences of one number are forced together
    # This backend's logits before each token.
    steps: Steps = field(default_factory=lambda: np.zeros(0, STEP))


@dataclass(frozen=True)
class Divergence:
    """The first token of a sequence at which a backend, left to itself, chose otherwise."""

    passage: str  # the sequence's label, under the name that the JSON report has
    index: int
    expected: int | None  # None where one had already stopped
    found: int | None
    expected_text: str
    found_text: str
    margin: float | None  # the reference's logit for `expected`, less that for `found`
    near_tie: bool
    explained: bool  # by the error in the logits, even if that takes more than a near-tie


class Alone(NamedTuple):
    """A module on the reference's input, relative to what it gives without a residual or a bias."""

    error: float
    gain: float  # rounding leaves it at 1, since its errors cancel
    allowed: float  # of an error


@dataclass(eq=False)
class Record:
    setup: dict[str, Any]  # see `setup_of`
    vocabulary: int = 0
    sequences: list[TokenSequence] = field(default_factory=list)
    modules: dict[Site, Sketch] = field(default_factory=dict)  # empty if the run was cut short
    speed: dict[str, float] = field(default_factory=dict)  # of the whole run
    text: str | None = None  # as users get it
    word_times: list[float] = field(default_factory=list)  # each word's start and end
    drew: bool = False  # whether that text depends on draws that no other run is held to
    given: str = ""  # a digest of what its last bits depend on, beside its input
    # The rest is for a run that followed a reference, or failed.
    splits: list[Divergence] = field(default_factory=list)
    traced_error: float = 0.0  # of the logits, with the graphs not compiled
    compiled_errors: list[float] = field(default_factory=list)  # from those to its own, by step
    alone: dict[Site, Alone] = field(default_factory=dict)
    failure: str | None = None
    failed_at: Site | None = None

    @property
    def name(self) -> str:
        return target_name(self.setup)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
