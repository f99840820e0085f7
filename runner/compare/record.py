"""What is kept of one backend's run. It grows by 400 bytes a token, and with nothing else."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.compare.logits import STEP, Steps
from runner.compare.sketch import Sketch
from runner.compare.trace import Site


@dataclass(eq=False)
class Passage:
    """Tokens that the reference chose in one go: a continuation, a window, or a language."""

    given: str  # a digest of what came before them: the prompt's ids, or the window's place
    tokens: list[int]  # with the end token, if it was chosen
    details: list[float] = field(default_factory=list)  # what else the run goes on from
    # This backend's logits before each token.
    steps: Steps = field(default_factory=lambda: np.zeros(0, STEP))


@dataclass(frozen=True)
class Split:
    """The first token of a passage at which a backend, left to itself, chose otherwise."""

    passage: str
    index: int
    expected: int | None  # None where one had already stopped
    found: int | None
    expected_text: str
    found_text: str
    margin: float | None  # the reference's logit for `expected`, less that for `found`
    near_tie: bool


@dataclass(eq=False)
class Record:
    setup: dict[str, Any]  # see `setup_of`
    vocabulary: int = 0
    passages: list[Passage] = field(default_factory=list)
    modules: dict[Site, Sketch] = field(default_factory=dict)  # empty if the run was cut short
    speed: dict[str, float] = field(default_factory=dict)
    # The rest is for a run that followed a reference, or failed.
    splits: list[Split] = field(default_factory=list)
    traced_error: float = 0.0  # of the logits, with the graphs not compiled
    failure: str | None = None
    failed_at: Site | None = None

    @property
    def name(self) -> str:
        return f"{self.setup['backend']}:{self.setup['precision']}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
