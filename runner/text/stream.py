"""From tokens' bytes to text that is safe to show: whole characters, and no part of a stop."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(
        self, stops: Sequence[str] = (), opening: str | None = None, unshown: str = ""
    ) -> None:
        """A chat reply has an `opening`, perhaps empty, which replaces its leading whitespace.

        If the text starts with the character `unshown`, that belongs to the prompt's last tag.
        """
        self.stopped = False
        self._stops = stops
        self._opening, self._unshown = opening, unshown
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # could be the start of a stop string

    @property
    def holding(self) -> bool:
        """Whether `push` would have more to give, if the text ended here."""
        return bool(self._held or self._utf8.getstate()[0])

    def push(self, piece: bytes, final: bool = False) -> str:
        """The text that is now certain."""
        text = self._utf8.decode(piece, final)
        if text and self._unshown:
            text, self._unshown = text.removeprefix(self._unshown), ""
        if self._stops:
            text = self._before_stop(self._held + text, final)
        if self._opening is not None and (text := text.lstrip()):
            text, self._opening = self._opening + text, None
        return text

    def _before_stop(self, text: str, final: bool) -> str:
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            self._utf8.reset()
            return text[: min(found)]
        certain = len(text) - (0 if final else max(overlap(text, stop) for stop in self._stops))
        self._held = text[certain:]
        return text[:certain]


def overlap(text: str, following: str) -> int:
    """The length of the longest end of `text` that `following` starts with."""
    start = max(len(text) - len(following), 0)
    while (start := text.find(following[0], start)) >= 0:
        if following.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0
