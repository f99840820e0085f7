"""MLX's affine quantisation: each group of weights in a row is `scale * level + bias`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP = 64  # weights that share a scale and a bias


@dataclass(frozen=True, eq=False)
class Quantized:
    """An (outputs, inputs) matrix, laid out as `mlx.core.quantize` lays it out."""

    words: NDArray[np.uint32]  # (outputs, inputs * bits / 32), the first level in the low bits
    scales: NDArray[Any]  # (outputs, groups)
    biases: NDArray[Any]  # (outputs, groups)
    bits: int
    pinned: bool = False  # its model has other bits, and it keeps its own in any quantised run

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.words.shape[1] * 32 // self.bits

    @property
    def group(self) -> int:
        return self.shape[1] // int(self.scales.shape[1])


# A checkpoint's tensor in host memory. bfloat16 is `ml_dtypes.bfloat16`.
Tensor = NDArray[Any] | Quantized


def can_quantize(shape: tuple[int, ...]) -> bool:
    return 0 not in shape and shape[1] % GROUP == 0


def quantize(matrix: NDArray[Any], bits: int) -> Quantized:
    """Min-max quantisation of each group, rounding to nearest; 4 or 8 bits."""
    top = np.float32(2**bits - 1)
    groups = matrix.astype(np.float32, order="C").reshape(len(matrix), -1, GROUP)
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    # Levels are chosen against the rounded scale and bias, the ones that will be used.
    scales, biases = ((high - low) / top).astype(np.float16), low.astype(np.float16)
    groups -= biases.astype(np.float32)[..., None]
    groups /= np.where(scales == 0, np.inf, scales).astype(np.float32)[..., None]
    levels = np.rint(groups, out=groups).clip(0, top).astype(np.uint8).reshape(len(matrix), -1)
    packed = levels if bits == 8 else levels[:, 0::2] | levels[:, 1::2] << 4
    return Quantized(packed.view(np.uint32), scales, biases, bits)


def widened(tensor: Quantized) -> Quantized:
    """The same values, with each level in 8 bits."""
    return replace(tensor, words=_levels(tensor).astype(np.uint8).view(np.uint32), bits=8)


def dense(tensor: Tensor) -> NDArray[Any]:
    """The tensor's values: itself, or float32 if it is quantised."""
    if not isinstance(tensor, Quantized):
        return tensor
    outputs, inputs = tensor.shape
    values = _levels(tensor).astype(np.float32).reshape(outputs, -1, tensor.group)
    values *= tensor.scales.astype(np.float32)[..., None]
    values += tensor.biases.astype(np.float32)[..., None]
    return values.reshape(outputs, inputs)


def _levels(tensor: Quantized) -> NDArray[Any]:
    # A row is one little-endian stream of bits, so a level may straddle two bytes.
    levels: NDArray[Any] = np.ascontiguousarray(tensor.words).view(np.uint8)
    if tensor.bits != 8:
        stream = np.pad(levels, ((0, 0), (0, 1)))
        byte, shift = np.divmod(np.arange(tensor.shape[1]) * tensor.bits, 8)
        pairs = stream.take(byte, axis=1) | stream.take(byte + 1, axis=1).astype(np.uint16) << 8
        levels = pairs >> shift.astype(np.uint16) & (2**tensor.bits - 1)
    return levels
