"""What subtitles must keep to. Each rule is declared here alone, for the API and the commands."""

from dataclasses import dataclass

from runner.errors import UsageError
from runner.options import checked, declared, option

LONG_PAUSE = 2.0  # seconds between two words; no cue spans a longer one
DEFAULT_LINE_COUNT = 2

_SECONDS = 0, 3600
_BROADCAST = {
    "max_line_width": 42,
    "min_duration": 5 / 6,
    "max_duration": 7.0,
    "max_cps": 20.0,
    "min_gap": 2 * 1001 / 24000,  # two frames at 23.976 a second, the slowest usual rate
}


@dataclass(frozen=True)
class SubtitleRules:
    """Checked when made. From then on, `broadcast` has filled in the rules that were not given."""

    max_line_width: int | None = option(None, "Columns in a subtitle line.", span=(2, 10_000))
    max_line_count: int | None = option(None, "Lines in a subtitle. Default: 2.", span=(1, 10_000))
    min_duration: float | None = option(None, "Of a subtitle.", metavar="SECONDS", span=_SECONDS)
    max_duration: float | None = option(None, "Of a subtitle.", metavar="SECONDS", span=(0.1, 3600))
    max_cps: float | None = option(None, "Characters a second.", metavar="N", span=(1, 1000))
    min_gap: float | None = option(None, "Between subtitles.", metavar="SECONDS", span=(0, 1))
    broadcast: bool = option(False, "42 columns, 2 lines, 5/6 to 7 s, 20 cps, a 2-frame gap.")

    def __post_init__(self) -> None:
        for each in declared(self):
            value = checked(each, getattr(self, each.name), each.name.replace("_", " "))
            if value is None and self.broadcast:
                value = _BROADCAST.get(each.name)
            object.__setattr__(self, each.name, value)
        if self.max_line_count and not self.max_line_width:
            raise UsageError("a max line count needs a max line width, such as 42")
        if self.max_duration and (self.min_duration or 0) > self.max_duration:
            raise UsageError(
                f"the min duration ({self.min_duration:.3g} s) "
                f"is over the max duration ({self.max_duration:.3g} s)"
            )

    def __bool__(self) -> bool:
        return self.timed or self.max_line_width is not None

    @property
    def timed(self) -> bool:
        """Whether any rule is about time."""
        timing = self.min_duration, self.max_duration, self.max_cps, self.min_gap
        return any(rule is not None for rule in timing)

    @property
    def line_count(self) -> int:
        return self.max_line_count or DEFAULT_LINE_COUNT
