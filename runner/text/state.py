"""A place in a text that a model can go on from, and its file."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.engine.prefix import ORIGIN_BYTES
from runner.engine.rwkv import HostState
from runner.errors import InputError, RunnerError, UsageError
from runner.models.rwkv.network import RwkvNetwork
from runner.text.options import MAX_HISTORY
from runner.text.request import History
from runner.weights import safetensors
from runner.weights.published import read_file
from runner.weights.quantize import Quantized, Tensor, dense
from runner.weights.rwkv import tuned_states

FORMAT = "runner-rwkv-state"
VERSION = 1
_PARTS = ("att_shift", "wkv", "ffn_shift")
_SAMPLED = 64  # values of a tensor in a signature: one quantisation group


@dataclass(frozen=True, eq=False, repr=False)
class RwkvState:
    """All that a model keeps of a text. It never changes, so it can be continued many times."""

    position: int  # tokens in all. The other fields are internal.
    arrays: HostState  # the network's, after all but the last token
    tokens: tuple[int, ...]  # the last ones. A tuned state has none, and no signature.
    generated: int  # how many of those, at the end, the model wrote
    model: str
    signature: NDArray[np.float32]

    def __repr__(self) -> str:
        return f"<RwkvState of {self.model} after {self.position} tokens>"

    @cached_property
    def identity(self) -> bytes:
        """Its name in a prefix cache."""
        return secrets.token_bytes(ORIGIN_BYTES)

    @property
    def history(self) -> History:
        return History(self.tokens, self.generated, self.position)

    def followed_by(self, tokens: Sequence[int]) -> list[int]:
        """What the network has yet to read of this text and `tokens`."""
        return [*self.tokens[-1:], *tokens]

    def save(self, path: str | os.PathLike[str]) -> None:
        if not self.tokens:
            raise UsageError(
                "a tuned state has read no text to save; keep the file that it is from"
            )
        tensors: dict[str, NDArray[Any]] = {
            _name(index): array for index, array in enumerate(self.arrays)
        }
        tensors |= {"history": np.array(self.tokens, np.int32), "signature": self.signature}
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "model": self.model,
            "position": str(self.position),
            "generated": str(self.generated),
        }
        safetensors.write(Path(path), tensors, metadata)


def read_state(path: str | os.PathLike[str]) -> RwkvState:
    """One that `RwkvState.save` wrote, or a tuned one."""
    try:
        if tuned := tuned_states(read_file(Path(path))[0]):
            return _tuned(path, tuned)
        tensors, metadata = safetensors.read(Path(path))
    except (RunnerError, OSError) as error:
        raise InputError(f"cannot load the state: {error}") from error
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved state")
    if metadata.get("version") != str(VERSION):
        raise InputError(
            f"{path} is a state of version {metadata.get('version')}, and this runner reads "
            f"version {VERSION}; upgrade runner"
        )
    try:
        return _parse(tensors, metadata)
    except (KeyError, ValueError) as error:
        raise InputError(f"the state {path} is damaged ({error}); save it again") from error


def _tuned(path: str | os.PathLike[str], matrices: Sequence[NDArray[np.float32]]) -> RwkvState:
    shift = np.zeros(matrices[0].shape[0] * matrices[0].shape[1], np.float32)
    arrays = tuple(part for matrix in matrices for part in (shift, matrix, shift))
    return RwkvState(0, arrays, (), 0, os.fspath(path), np.zeros((2, 0), np.float32))


def _parse(tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> RwkvState:
    history, position, generated = (
        tensors["history"],
        int(metadata["position"]),
        int(metadata["generated"]),
    )
    if history.dtype != np.int32 or history.ndim != 1 or not 0 < len(history) <= MAX_HISTORY:
        raise ValueError("its history is not a list of tokens")
    if not 0 <= generated <= len(history) <= position < 1 << 63:
        raise ValueError("its counts disagree")
    names = [*map(_name, range(len(tensors) - 2)), "signature"]
    *arrays, signature = floats = [np.array(tensors[name]) for name in names]
    if not all(array.dtype == np.float32 and np.isfinite(array).all() for array in floats):
        raise ValueError("its numbers are not all finite float32")
    tokens = tuple(history.tolist())
    return RwkvState(position, tuple(arrays), tokens, generated, metadata["model"], signature)


def _name(index: int) -> str:
    return f"blocks.{index // 3}.{_PARTS[index % 3]}"


def signature_of(tensors: Mapping[str, Tensor], blocks: int) -> NDArray[np.float32]:
    """A few weights, over how far storing them may have moved each.

    A hash would tell a model from its own 16-bit or quantised copy; this tells it from others.
    """
    parts = ("ln1.weight", "ln2.bias", "att.key.weight", "att.output.weight", "ffn.value.weight")
    names = [f"blocks.{block}.{part}" for block in (0, blocks // 2, blocks - 1) for part in parts]
    return np.concatenate([_sample(tensors[name]) for name in [*names, "head.weight"]], axis=1)


def _sample(tensor: Tensor) -> NDArray[np.float32]:
    step = 0.0
    if isinstance(tensor, Quantized):
        first = Quantized(tensor.words[:1], tensor.scales[:1], tensor.biases[:1], tensor.bits)
        row = dense(first)[0]
        step = float(np.abs(first.scales[0, :2].astype(np.float32)).max())
    else:
        row = tensor[0] if tensor.ndim == 2 else tensor.reshape(-1)
    values = row[:_SAMPLED].astype(np.float32)
    return np.stack([values, np.abs(values) / 256 + step + 1e-7])  # bfloat16 keeps 8 bits


def check_state(state: RwkvState, network: RwkvNetwork, signature: NDArray[np.float32]) -> None:
    """Refuse a state that another model made. A tuned state says nothing of that but its size."""
    theirs = state.signature
    fits = [array.shape for array in state.arrays] == [p.shape[1:] for p in network.new_state()]
    if not state.tokens:
        if not fits:
            raise InputError(f"{state.model} was tuned for a model of another size; use that one")
    elif not (
        fits
        and all(0 <= token < network.vocabulary for token in state.tokens)
        and theirs.shape == signature.shape
        and (np.abs(theirs[0] - signature[0]) <= theirs[1] + signature[1]).all()
    ):
        raise InputError(
            f"the state was made by another model ({state.model:.200}); "
            "use that model, or read the text again with this one"
        )
