"""Noticing that the decoder has begun to repeat itself."""

from collections.abc import Sequence

# People do repeat themselves, so a loop takes this many rounds and this many tokens.
MIN_ROUNDS = 4
MIN_TOKENS = 32


def looping_tokens(text: Sequence[int]) -> int:
    """How many of the last text tokens repeat an earlier round of a loop; 0 if there is none."""
    for period in range(1, len(text) // MIN_ROUNDS + 1):
        if text[-1] == text[-1 - period]:
            length = period * max(MIN_ROUNDS, -(-MIN_TOKENS // period))
            if length <= len(text) and text[-length:-period] == text[period - length :]:
                return length - period
    return 0
