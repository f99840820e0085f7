"""Warnings that say where a recording was skipped, filled or left unread, without flooding."""

import math
import warnings
from dataclasses import dataclass, field
from enum import Enum

from runner.errors import RunnerWarning

_SAID_AT_ONCE = 2  # places of one fault; the rest share a warning at the end
_SAME_PLACE = 0.25  # seconds; damage comes in bursts
_BRIEF = 0.2  # seconds; a shorter fault is said to be at one time
_LISTED = 5  # places in that warning


class Fault(Enum):
    """The words that follow the recording's name. The place goes in the braces."""

    GAP = "has a gap {}, where sound is missing or damaged; it counts as silence"
    OVERLAP = "has sound that overlaps {}; the overlap is skipped"
    DAMAGE = "is damaged {}; using the audio that can be decoded"
    CUT = "is cut short {}; using the audio that is there"
    SHORT = "is cut short {}; if it lost a part before that, later times may be early"
    UNREAD = "cannot be read past the sound {}; the rest is damaged or of another kind"
    NOT_FINITE = "holds samples that are not finite or far out of range {}; using silence for them"
    CHANNELS = "changes its number of channels {}; a missing one is silent, a new one is not heard"
    LOSS = "is damaged {}; later times may be early"
    RESET = "has a clock that was reset {}; later times count on from there, and may be off"
    JOIN = "is joined to another file {}; later times may be up to 0.2 s late"


_MOVES_LATER_TIMES = {Fault.LOSS, Fault.RESET, Fault.JOIN}
_ENDS_EARLY = {Fault.CUT, Fault.SHORT, Fault.UNREAD}


@dataclass
class _Tally:
    count: int = 0
    unsaid: list[tuple[float, float]] = field(default_factory=list)  # the first few
    longest: tuple[float, float] = (0, 0)  # of all the unsaid
    last: float = 0.0


class Notes:
    """The warnings of one read from `start` to `end`. `said` is shared with the other reads."""

    def __init__(self, name: str, said: list[str], start: float = 0, end: float = math.inf) -> None:
        self.offset = 0.0  # seconds before the joined file that is being read
        self._name, self._said = name, said
        self._start, self._end = start, end
        self._ended_early = False
        self._tallies: dict[Fault, _Tally] = {}
        self._latest: tuple[Fault, float, float] | None = None  # held, as it may yet grow

    def say(self, problem: str) -> None:
        if problem not in self._said:
            self._said.append(problem)
            warnings.warn(f"{self._name} {problem}", RunnerWarning, stacklevel=2)

    def note(self, fault: Fault, start: float, end: float | None = None) -> None:
        """Warn of `fault`, unless it has no bearing on what was asked for."""
        self._ended_early |= fault in _ENDS_EARLY
        start, end = self.offset + start, self.offset + (start if end is None else end)
        if start >= self._end or (end < self._start and fault not in _MOVES_LATER_TIMES):
            return
        if self._latest:
            held, held_start, held_end = self._latest
            grows = (held, fault) == (Fault.DAMAGE, Fault.GAP) or held is fault is not Fault.GAP
            if grows and start - held_end < _SAME_PLACE:
                self._latest = held, held_start, max(end, held_end)
                return
            if not (
                held is Fault.DAMAGE and fault is Fault.CUT and start - held_start < _SAME_PLACE
            ):
                self._count(*self._latest)  # unless it is the torn end of a cut file
        self._latest = fault, start, end

    def join(self) -> None:
        """Another file begins at `offset`, which is too early if the last one lost its end."""
        if self._ended_early:
            self.note(Fault.LOSS, 0)
        self._ended_early = False

    def reach(self, time: float) -> None:
        """The read has come to `time` on the recording's clock: say what lies behind it."""
        if self._latest and time - self._latest[2] >= _SAME_PLACE:
            latest, self._latest = self._latest, None
            self._count(*latest)

    def finish(self) -> None:
        self.reach(math.inf)
        for fault, tally in self._tallies.items():
            more = tally.count - _SAID_AT_ONCE
            if more > _LISTED:
                place = f"in {more} more places {_place(tally.unsaid[0][0], tally.last)}"
                start, end = tally.longest
                self.say(
                    fault.value.format(
                        f"{place}, the longest {_place(start, end)}"
                        if end - start >= _BRIEF
                        else place
                    )
                )
            elif more > 0:
                places = ", ".join(_place(start, end) for start, end in tally.unsaid)
                self.say(fault.value.format(f"also {places}"))

    def _count(self, fault: Fault, start: float, end: float) -> None:
        tally = self._tallies.setdefault(fault, _Tally())
        tally.count, tally.last = tally.count + 1, end
        if tally.count <= _SAID_AT_ONCE:
            self.say(fault.value.format(_place(start, end)))
            return
        if len(tally.unsaid) < _LISTED:
            tally.unsaid.append((start, end))
        tally.longest = max(tally.longest, (start, end), key=lambda span: span[1] - span[0])


def _place(start: float, end: float) -> str:
    if end - start < _BRIEF:
        return f"at {clock_time(start)}"
    return f"from {clock_time(start)} to {clock_time(end)}"


def clock_time(seconds: float) -> str:
    """[H:]M:S to a tenth of a second, as the `start` option takes it."""
    minutes, tenths = divmod(round(10 * max(seconds, 0)), 600)
    whole = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{whole}:{tenths / 10:04.1f}"
