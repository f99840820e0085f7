"""Log-probabilities from logits, in NumPy or MLX."""

from typing import Any


def shift_and_total(xp: Any, logits: Any) -> tuple[Any, Any]:
    """Logits less their greatest, and the (rows, 1) to take off those for log-probabilities."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted, xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


def log_softmax_at(xp: Any, logits: Any, tokens: Any) -> Any:
    """The log-probabilities of (rows, count) tokens under (rows, vocabulary) logits."""
    shifted, total = shift_and_total(xp, logits)
    return xp.take_along_axis(shifted, tokens.astype(xp.int32), axis=-1) - total
