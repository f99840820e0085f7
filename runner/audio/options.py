"""Which part of a recording is read. Light enough for the command line to import."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from runner.errors import UsageError
from runner.options import option

SAMPLE_RATE = 16_000
MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 64
MAX_SECONDS = 1e9  # some 30 years; keeps a time in any container's ticks inside 64 bits

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+\.?\d*|\.\d+)", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class AudioOptions:
    """Checked when made. From then on, times are floats and a channel's number is an int."""

    raw_rate: int | None = option(None, "The input is headerless 16-bit mono PCM.", metavar="HZ")
    start: float | str | None = option(None, "Begin here: seconds or [H:]M:S.", metavar="TIME")
    end: float | str | None = option(None, "Stop here. Times stay the recording's.", metavar="TIME")
    track: int | None = option(None, "The audio track, from 1.")
    channel: int | Literal["each"] | None = option(
        None, "One channel, from 1; or each apart, as a speaker. Default: a mix.", metavar="N|each"
    )

    def __post_init__(self) -> None:
        rate = self.raw_rate
        if rate is not None and not (isinstance(rate, int) and MIN_RATE <= rate <= MAX_RATE):
            raise UsageError(f"the raw rate must be {MIN_RATE} to {MAX_RATE} Hz, not {rate!r}")
        start, end = _seconds("start", self.start), _seconds("end", self.end)
        if end is not None and end <= (start or 0):
            raise UsageError(f"the end ({end:g} s) must come after the start ({start or 0:g} s)")
        checked = {"start": start, "end": end, "track": _ordinal("track", self.track)}
        if self.channel != "each":
            checked["channel"] = _ordinal("channel", self.channel, " or 'each'")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def start_s(self) -> float:
        return float(self.start or 0)

    @property
    def start_sample(self) -> int:
        return round(self.start_s * SAMPLE_RATE)


def _seconds(name: str, value: object) -> float | None:
    if value is None:
        return None
    seconds = math.nan
    if isinstance(value, str) and (found := _TIME.fullmatch(value.strip())):
        hours, minutes, rest = (float(part or 0) for part in found.groups())
        if (not found[2] or rest < 60) and (not found[1] or minutes < 60):
            seconds = 3600 * hours + 60 * minutes + rest
    elif isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            seconds = float(value)
    if not 0 <= seconds <= MAX_SECONDS:
        raise UsageError(f"the {name} must be seconds or [H:]M:S, as in 90 or 1:30, not {value!r}")
    return seconds


def _ordinal(name: str, value: object, other: str = "") -> int | None:
    if value is None:
        return None
    number = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value
    if not isinstance(number, Integral) or isinstance(number, bool) or int(number) < 1:
        raise UsageError(f"the {name} must be a number from 1{other}, not {value!r}")
    return int(number)
