import subprocess
import sys

import numpy as np
import pytest

import runner
from runner.audio import AudioOptions


@pytest.mark.parametrize(
    ("time", "seconds"),
    [(90, 90), ("90.5", 90.5), ("1:30", 90), ("90:00", 5400), ("1:02:03.25", 3723.25), (".5", 0.5)],
)
def test_a_time_is_seconds_or_hours_minutes_and_seconds(time, seconds):
    start = AudioOptions(start=time).start
    assert (start, type(start)) == (seconds, float)


def test_a_track_or_channel_may_be_digits_or_a_numpy_integer():
    assert AudioOptions(track=np.int64(2), channel="3") == AudioOptions(track=2, channel=3)
    assert AudioOptions(channel="each").channel == "each"


@pytest.mark.parametrize(
    "options",
    [
        *({"start": bad} for bad in (-1, "-1", "1:60", "1:60:00", "1:2:3:4", "", True, [], np.nan)),
        *({"end": bad} for bad in (0, np.inf, "9" * 400, 10**400)),
        *({"channel": bad} for bad in (0, "0", "left", 1.5, True)),
        {"start": 5, "end": "0:05"},
        {"track": "each"},
        {"raw_rate": 16},
    ],
)
def test_a_bad_option_is_a_usage_error(options):
    with pytest.raises(runner.UsageError, match="must"):
        AudioOptions(**options)


def test_checking_options_loads_no_numpy():
    script = "import sys; from runner.audio import AudioOptions; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
