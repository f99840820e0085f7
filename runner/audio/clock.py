"""Placing decoded frames on the recording's clock.

Samples are counted, which is exact. A container's timestamps are coarse and may jitter or be
damaged, so they move the count only when they have left it and stay away.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from runner.audio.notes import Fault, Notes
from runner.audio.options import MAX_SECONDS

TOLERANCE = 0.03  # seconds by which the count may differ from the timestamps
MAX_JITTER = 0.1  # seconds
_ROUNDING = 0.012  # seconds by which the timestamps of a whole file may be off
_MAX_OVERLAP = 0.5  # seconds; a longer step back is a clock that was reset
_LOOKAHEAD_SECONDS, _LOOKAHEAD_FRAMES = 1.0, 64  # in which the timestamps may come back

Frame = TypeVar("Frame")


@dataclass(slots=True)
class FrameTiming:
    """What the clock needs to know of a frame."""

    stamp: float | None  # seconds on the container's clock; None if it has none
    seconds: float
    pause: float = 0.0  # seconds before it that no timestamp shows, and that gave no sound
    fault: Fault | None = None  # what lay between it and the frame before


class Clock(Generic[Frame]):
    def __init__(self, origin: float, first: float | None, notes: Notes) -> None:
        """`origin` is the timestamp of time 0, and `first` that of the first frame."""
        self.offset = -origin  # from a timestamp to a time
        self.was_reset = False
        self.has_lost = False  # whether it has passed damage of unknown length
        # When the next frame is due. Sound that starts after the picture is no fault.
        self.due = 0.0 if first is None or first - origin <= TOLERANCE else first - origin
        self._unfilled = 0.0  # by which the last timestamp was ahead of the count
        self._notes = notes

    @property
    def end(self) -> float:
        """Where a joined file would start: what was too little to fill must not add up."""
        return self.due + (self._unfilled if _ROUNDING < self._unfilled <= MAX_JITTER else 0)

    def time_of(self, piece: FrameTiming) -> float:
        """By its timestamp if it has one, and else by the count."""
        if piece.stamp is None or not abs(piece.stamp + self.offset) < MAX_SECONDS:
            return self.due + piece.pause
        return piece.stamp + self.offset

    def pass_over(self, piece: FrameTiming, settle: bool = False) -> None:
        """Go past a piece that is not wanted.

        Vorbis stamps some frames late and none early, so `settle` keeps a count that is lower.
        """
        time = self.time_of(piece)
        if piece.fault:
            self._note(piece.fault, self.due, self.due)
        if time < self.due - _MAX_OVERLAP:
            time = self._reset(time - self.due)
        elif settle and piece.stamp is not None and 0 < time - self.due < TOLERANCE:
            time = self.due
        self.due = time + piece.seconds

    def place(
        self, frames: Iterator[tuple[FrameTiming, Frame]]
    ) -> Iterator[tuple[float, bool, Frame]]:
        """Each frame with its time, and whether that breaks the count."""
        ahead: deque[tuple[FrameTiming, Frame]] = deque()
        while item := (ahead.popleft() if ahead else next(frames, None)):
            piece, frame = item
            step = self.time_of(piece) - self.due
            if piece.stamp is not None:
                drift = step
                step = self._lasting(step, piece, ahead, frames) if abs(step) > TOLERANCE else 0
                self._unfilled = drift - step
            if step or piece.fault:
                self._move(step, piece)
            time = self.due
            self.due += piece.seconds
            yield time, step != 0, frame

    def _lasting(
        self,
        step: float,
        piece: FrameTiming,
        ahead: deque[tuple[FrameTiming, Frame]],
        frames: Iterator[tuple[FrameTiming, Frame]],
    ) -> float:
        """How much of a step in the timestamps all the next frames share."""
        counted = piece.seconds
        for index in range(_LOOKAHEAD_FRAMES):
            if index == len(ahead):
                if (item := next(frames, None)) is None:
                    return step if abs(step) > MAX_JITTER or counted > 2 * MAX_JITTER else 0
                ahead.append(item)
            later = ahead[index][0]
            if later.stamp is not None:
                drift = self.time_of(later) - self.due - counted
                if abs(drift) <= TOLERANCE or (drift * step < 0 and abs(drift) < _MAX_OVERLAP):
                    return 0
                if drift * step < 0:  # the clock is moved again, so the rest say nothing of this
                    break
                step = min(step, drift, key=abs)
            counted += later.seconds
            if counted > _LOOKAHEAD_SECONDS:
                break
        return step

    def _move(self, step: float, piece: FrameTiming) -> None:
        before = self.due
        if step < -_MAX_OVERLAP:
            self._reset(step)
            return
        self.due += step
        if step < 0:
            self._notes.note(Fault.OVERLAP, self.due, before)
        elif fault := piece.fault or (None if piece.stamp is None else Fault.GAP):
            self._note(fault, before, self.due)

    def _note(self, fault: Fault, start: float, end: float) -> None:
        self.has_lost |= fault is Fault.LOSS
        self._notes.note(fault, start, None if fault is Fault.LOSS else end)

    def _reset(self, step: float) -> float:
        self._notes.note(Fault.RESET, self.due)
        self.offset -= step
        self.was_reset = True
        return self.due
