"""Writes the folder that `runner convert` makes. It is read like any other MLX-style folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from runner.errors import OutputError
from runner.files import atomic_write, mode_of, new_temporary, remove_abandoned
from runner.weights import safetensors
from runner.weights.checkpoint import Checkpoint
from runner.weights.mapped import reading
from runner.weights.names import Family
from runner.weights.published import FORMAT_KEY, FORMAT_VERSION
from runner.weights.quantize import Quantized

_WEIGHTS = "model.safetensors"


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A temporary whose files appear at `path`, which must be new or empty, once they are whole."""
    try:
        target = Path(os.path.realpath(path))
        # An empty folder is filled, not replaced: it may be a mount point, or the current one.
        if exists := bool(mode_of(path)):
            remove_abandoned(target)
            _require_empty(path)
        with new_temporary(
            target if exists else target.parent, partial(Path.mkdir, parents=True)
        ) as temporary:
            yield temporary
            if exists:
                _require_empty(path, but=temporary.name)
                for file in sorted(temporary.iterdir(), key=lambda file: file.name == _WEIGHTS):
                    file.rename(target / file.name)  # the weights last: they make it a model
            else:
                temporary.rename(target)  # fails if something has been put there meanwhile
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error
    except OutputError as error:
        if isinstance(error.__cause__, OSError):  # name the folder, not its temporary
            raise OutputError(f"cannot write {path}: {error.__cause__.strerror}") from error
        raise


def _require_empty(path: Path, but: str = "") -> None:
    if not path.is_dir() or any(entry.name != but for entry in path.iterdir()):
        raise OutputError(f"{path} already exists; remove it, or name a new folder")


def write(folder: Path, checkpoint: Checkpoint, family: Family) -> None:
    arrays: dict[str, NDArray[Any]] = {}
    quantization: dict[str, Any] = {}
    for name, tensor in checkpoint.tensors.items():
        if not isinstance(tensor, Quantized):
            arrays[name] = tensor
            continue
        layer = name.removesuffix(".weight")
        arrays[name] = tensor.words
        arrays[f"{layer}.scales"], arrays[f"{layer}.biases"] = tensor.scales, tensor.biases
        own = {"bits": tensor.bits, "group_size": tensor.group}
        if {key: quantization.setdefault(key, value) for key, value in own.items()} != own:
            quantization[layer] = own
    safetensors.write(folder / _WEIGHTS, arrays, {"format": "mlx"})

    config: dict[str, Any] = {FORMAT_KEY: FORMAT_VERSION, "model_type": family}
    if quantization:
        config["quantization"] = quantization
    files = {"config.json": _json(config)}
    if checkpoint.settings:
        files["generation_config.json"] = _json(dict(checkpoint.settings))
    if checkpoint.vocabulary:
        files["vocab.txt"] = "".join(f"{piece!r}\n" for piece in checkpoint.vocabulary).encode()
    elif checkpoint.tokenizer:
        with reading(checkpoint.tokenizer):
            files[checkpoint.tokenizer.name] = checkpoint.tokenizer.read_bytes()
    for name, data in files.items():
        with atomic_write(folder / name) as file:
            file.write(data)


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
