"""A model as found on disk, whatever layout it was published in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.weights.quantize import Tensor


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # a Hub id or a path, for reports
    # Under the names that the network uses. A lookup maps that tensor from its file, and reads
    # nothing; the pages are given back when the array is dropped.
    tensors: Mapping[str, Tensor]
    tokenizer: Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # Whisper's decoding, RWKV's chat
    bits: int | None = None  # if it is stored quantised
    vocabulary: list[bytes] | None = None  # each token's, if they are in the weights' own file
    unused_vocabularies: Sequence[str] = ()  # files beside it that a user may have meant
