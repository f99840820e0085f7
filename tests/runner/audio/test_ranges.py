import io

import numpy as np
import pytest

import runner
from support.media import (
    CONTAINERS,
    UNKNOWN,
    Counted,
    Trickle,
    blocks,
    chirp,
    encoded,
    murmur,
    pcm,
    read,
    warned,
    wav,
)

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 16000),
        ("wav", "pcm_s24le", 44100),
        ("wav", "pcm_mulaw", 8000),
        ("flac", "flac", 44100),
        ("mp4", "alac", 44100),
        ("mp4", "aac", 16000),
        ("mp3", "libmp3lame", 22050),
        ("ogg", "libopus", 48000),
        ("mpegts", "mp2", 44100),
    ],
)
def test_a_range_has_the_samples_that_a_whole_read_has_there(kind, container, codec, rate):
    options = {"aac_pns": "0"} if codec == "aac" else None  # which draws its noise afresh
    data = encoded(murmur(7, rate), container, codec, rate, options=options)
    found = blocks(kind(data), start=5.123, end="0:06.5")
    assert found[0].start == 81968
    samples = np.concatenate([block.samples for block in found])
    np.testing.assert_allclose(samples, read(io.BytesIO(data))[81968:104000], atol=1e-4)


def test_a_range_of_an_array_or_of_raw_pcm_keeps_the_clock():
    for source, rate in ((murmur(3), None), (Trickle(pcm(murmur(3))), 16000)):
        samples = read(source, start=1, end=2, raw_rate=rate)
        np.testing.assert_allclose(
            samples, np.r_[np.zeros(16000), murmur(3)[16000:32000]], atol=1e-4
        )


def test_a_range_of_matroska_is_right_to_its_millisecond():
    data = encoded(murmur(20, 44100), "matroska", "flac", 44100, video=20)
    whole, part = (read(io.BytesIO(data), start=start)[240_000:] for start in (None, 15))
    assert np.argmax(np.correlate(part[:9000], whole[500:8500])) == pytest.approx(500, abs=16)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("mp4", "alac"), ("matroska", "pcm_s16le")],
)
def test_the_sound_before_a_late_start_is_not_read(monkeypatch, container, codec):
    monkeypatch.setattr("runner.audio.joins.MAX_SEARCHED_BYTES", 0)  # as in a file of hours
    file = Counted(encoded(murmur(120), container, codec, 16000))
    assert blocks(file, start=100, end=102)[0].start == 1_600_000
    assert file.taken < len(file.getvalue()) / 3


def test_a_range_may_lie_in_the_second_of_two_joined_files():
    data = b"".join(encoded(murmur(6, seed=seed), "ogg", "flac", 16000) for seed in (0, 1))
    np.testing.assert_allclose(
        read(io.BytesIO(data), start=10)[160_000:], murmur(6, seed=1)[64000:], atol=1e-4
    )


def test_a_range_in_a_gap_is_empty_and_only_its_own_faults_are_warned_of():
    def late(time):
        return time + 100 * (time > 1.99)

    data = encoded(murmur(8), "matroska", "pcm_s16le", 16000, retime=late)
    found, (warning,) = warned(blocks, io.BytesIO(data), start=50, end=60)
    assert found == [] and "gap" in warning
    assert blocks(io.BytesIO(data), start=105)[0].start == 105 * 16000
    assert len(read(io.BytesIO(data), end=1.5)) == 24000


def test_reading_stops_at_the_end_of_the_range():
    pipe = Trickle(wav(murmur(30), size=UNKNOWN))
    assert len(read(pipe, end=1)) == 16000 and pipe.taken < 50_000


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), *CONTAINERS])
def test_a_start_past_the_end_is_an_error_that_gives_the_length(kind, container, codec):
    data = encoded(chirp(4, 48000), container, codec)
    with pytest.raises(runner.InputError, match=r"start, 1:00:00.0, is past its end at 0:04\.[01]"):
        read(kind(data), start=3600)
