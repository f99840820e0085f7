import io
import re
import struct
import warnings

import av
import numpy as np
import pytest

import runner
from runner.audio import TooLongError, open_audio
from support.media import (
    CONTAINERS,
    Trickle,
    blocks,
    chirp,
    encoded,
    holed,
    likeness,
    murmur,
    pcm,
    read,
    sound_file,
    warned,
    wav,
)

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("wav", "pcm_mulaw"),
        ("aiff", "pcm_s16be"),
        *CONTAINERS[2:6],
        CONTAINERS[7],
    ],
)
def test_a_truncated_file_gives_its_audio_and_one_warning(container, codec):
    data = encoded(chirp(8, 48000), container, codec)
    with pytest.warns(runner.RunnerWarning, match="cut short") as caught:
        audio = open_audio(io.BytesIO(data[: len(data) * 6 // 10 | 1]))
        list(audio)
        samples = np.concatenate(list(audio))
    assert len(caught) == 1
    assert 3 < len(samples) / 16000 < 6
    assert likeness(samples, chirp(3)) > 0.99


def test_audio_after_a_damaged_stretch_keeps_its_place():
    data = bytearray(sound_file(chirp(20), 16000, "FLAC"))
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    with pytest.warns(runner.RunnerWarning, match="damaged"):
        samples = read(io.BytesIO(data))
    assert len(samples) == 320000
    np.testing.assert_allclose(samples[-80000:], chirp(20)[-80000:], atol=1e-4)


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_a_flac_counts_from_its_first_frame_unless_damage_lies_before_that(kind):
    data = sound_file(murmur(4), 16000, "FLAC")
    with av.open(io.BytesIO(data)) as container:
        first, _, _, fourth, *_ = (packet.pos for packet in container.demux())
    wanted = read(io.BytesIO(data))
    np.testing.assert_array_equal(read(kind(data[:first] + data[fourth:])), wanted[3 * 4096 :])
    samples, (warning,) = warned(read, kind(data[:first] + bytes(fourth - first) + data[fourth:]))
    assert "damaged from 0:00.0 to 0:00.8" in warning
    np.testing.assert_array_equal(samples[3 * 4096 :], wanted[3 * 4096 :])


def test_joined_files_are_read_to_the_end():
    mp3s = (encoded(chirp(rate=rate), "mp2", "mp2", rate) for rate in (44100, 32000))
    assert len(read(io.BytesIO(b"".join(mp3s)))) == pytest.approx(64000, abs=2400)
    oggs = (encoded(chirp(rate=48000), "ogg", "libopus") for _ in range(2))
    assert len(read(io.BytesIO(b"".join(oggs)))) == pytest.approx(64000, abs=2400)


def test_sound_that_starts_late_and_ends_early_keeps_the_videos_clock():
    samples = read(io.BytesIO(encoded(chirp(rate=48000), "matroska", "flac", video=9, delay=3)))
    assert not samples[:47000].any()
    assert likeness(samples[48000:], chirp()) > 0.99


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_wavs_joined_by_cat_are_all_heard(kind):
    first, second = wav(chirp(1)), wav(chirp(2, 8000), 8000)
    joined = read(kind(first + b"LIST\4\0\0\0INFO" + second))
    np.testing.assert_array_equal(joined, np.r_[read(io.BytesIO(first)), read(io.BytesIO(second))])


def test_chunks_after_the_samples_are_not_heard():
    for samples in (chirp(), np.zeros(0)):
        data = wav(samples) + b"LIST\4\0\0\0INFO"
        data = b"RIFF" + struct.pack("<I", len(data) - 8) + data[8:]
        assert len(read(Trickle(data))) == len(samples)


def test_a_wav_past_4_gib_is_not_cut_at_its_wrapped_size(tmp_path):
    with (path := tmp_path / "sparse.wav").open("wb") as file:
        file.write(wav(chirp()))
        file.truncate(file.tell() + 2**32)
    with open_audio(path) as audio:
        assert audio.duration == 2 + 2**31 / 16000


def test_samples_that_are_not_finite_become_silence():
    samples = chirp()
    samples[[5, 6, 7, 8]] = np.nan, np.inf, -np.inf, 1e300
    for source in (samples, io.BytesIO(sound_file(samples, 16000, "WAV", "DOUBLE"))):
        with pytest.warns(runner.RunnerWarning, match="not finite"):
            mended = read(source)
        np.testing.assert_allclose(mended, np.where(np.abs(samples) < 1, samples, 0), atol=1e-7)


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s24le"), *CONTAINERS])
def test_mangled_files_give_finite_audio_or_an_input_error(container, codec):
    random = np.random.default_rng(0)
    whole = np.frombuffer(encoded(chirp(0.5, 48000), container, codec), np.uint8)
    for trial in range(40):
        data = whole[: random.integers(1, len(whole))] if trial % 4 == 0 else whole
        data, span = data.copy(), min(len(data), 120) if trial % 2 else len(data)
        data[random.integers(0, span, 4)] = random.integers(0, 256, 4)
        source = Trickle(data.tobytes()) if trial % 3 == 0 else io.BytesIO(data.tobytes())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", runner.RunnerWarning)
            try:
                assert np.isfinite(read(source)).all()
            except runner.InputError as error:
                assert "\n" not in str(error)


def test_lost_packets_do_not_add_up_nor_flood():
    def lose_some(time):
        return None if round(time * 50) % 25 == 24 else time

    data = encoded(murmur(30), "matroska", "pcm_s16le", 16000, retime=lose_some)
    samples, said = warned(read, io.BytesIO(data))
    assert len(samples) == pytest.approx(30 * 16000, abs=800)
    assert len(said) == 3 and "gap at 0:01.0" in said[0] and "more places from 0:03.0" in said[2]


def test_timestamps_that_jitter_change_nothing():
    def in_bursts(time):  # as a browser stamps what it records
        burst, place = divmod(round(time * 50), 4)
        return time if burst < 6 else 0.08 * burst + 0.06 + 0.001 * (place - 3)

    data = encoded(murmur(4), "matroska", "pcm_s16le", 16000, retime=in_bursts)
    np.testing.assert_allclose(read(io.BytesIO(data)), murmur(4), atol=1e-4)


def test_timestamps_that_run_slow_are_followed():
    data = encoded(murmur(10), "matroska", "pcm_s16le", 16000, retime=lambda time: 0.98 * time)
    samples, said = warned(read, io.BytesIO(data))
    assert len(samples) == pytest.approx(9.8 * 16000, abs=500)
    assert "overlaps at 0:01" in said[0]


def with_a_gap(seconds):
    return encoded(
        murmur(4),
        "matroska",
        "pcm_s16le",
        16000,
        retime=lambda time: time + seconds * (time > 1.99),
    )


def test_a_long_gap_is_a_jump_and_a_short_one_is_silence():
    found, (warning,) = warned(blocks, io.BytesIO(with_a_gap(300_000)))
    assert [(start, len(samples)) for start, samples in found] == [
        (0, 32000),
        (300_002 * 16000, 32000),
    ]
    assert "gap from 0:02.0 to 83:20:02.0" in warning
    found, _ = warned(blocks, io.BytesIO(with_a_gap(0.5)))
    wanted = np.insert(murmur(4), 32000, np.zeros(8000))
    np.testing.assert_allclose(np.concatenate([each.samples for each in found]), wanted, atol=1e-4)


def test_the_length_limit_counts_a_gap():
    audio = open_audio(Trickle(with_a_gap(3600)), max_seconds=3600)
    with audio, pytest.raises(TooLongError, match="limit of 1:00:00"):
        warned(list, audio.streams()[0])
    with open_audio(chirp(2), max_seconds=2) as audio:
        assert sum(len(block.samples) for block in audio.streams()[0]) == 32000


def test_sound_that_starts_ten_minutes_into_a_video_is_a_late_block():
    data = encoded(chirp(), "matroska", "flac", 16000, video=1, delay=610)
    assert blocks(io.BytesIO(data))[0].start == 610 * 16000


def test_a_clock_that_was_reset_counts_on_with_a_warning():
    data = encoded(murmur(3, 48000), "mpegts", "mp2")
    once = read(io.BytesIO(data))
    samples, (warning,) = warned(read, io.BytesIO(data * 2))
    assert "reset at 0:03.0" in warning
    assert len(samples) == 2 * len(once) and likeness(samples[len(once) :], once) > 0.99


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mpegts", "mp2"), ("ogg", "flac"), ("matroska", "flac"), ("mp4", "alac")],
)
def test_what_follows_a_hole_keeps_its_time_and_the_warning_says_where(container, codec):
    data = encoded(murmur(20, 48000), container, codec)
    whole = read(io.BytesIO(data))
    samples, (warning,) = warned(read, io.BytesIO(holed(data)))
    start, end = map(float, re.search(r"from 0:(\S+) to 0:([\d.]+)", warning).groups())
    assert 7 <= start <= 8.2 and 9.8 <= end < 16
    assert likeness(samples[16 * 16000 :], whole[16 * 16000 + 100 :]) > 0.99


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac")])
@pytest.mark.parametrize("start", [None, 8])
def test_a_hole_in_a_format_without_timestamps_says_that_times_may_be_early(
    container, codec, start
):
    data = holed(encoded(murmur(10), container, codec, 16000))
    _, (warning,) = warned(read, io.BytesIO(data), start=start)
    assert re.search(r"damaged at 0:0[34]\.\d; later times may be early", warning)


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
@pytest.mark.parametrize(
    ("container", "codec"),
    [("ogg", "libopus"), ("ogg", "flac"), ("flac", "flac"), ("webm", "libopus"), ("mp4", "alac")],
)
def test_joined_files_of_different_layouts_give_what_each_gives_alone(kind, container, codec):
    first = encoded(murmur(1, 48000), container, codec)
    second = encoded(np.outer(murmur(2), [1, 1]), container, codec, 16000, layout="stereo")
    wanted = np.r_[read(io.BytesIO(first)), read(io.BytesIO(second))]
    np.testing.assert_allclose(read(kind(first + second)), wanted, atol=1e-6)
    with open_audio(io.BytesIO(first + second)) as audio:
        assert audio.duration == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize(("codec", "video"), [("aac", 0), ("mp2", 2)])
def test_transport_streams_with_different_tracks_are_both_heard(codec, video):
    parts = [
        encoded(murmur(2, 48000), "mpegts", "mp2"),
        encoded(chirp(2, 48000), "mpegts", codec, video=video),
    ]
    for first, second in (parts, parts[::-1]):
        alone = read(io.BytesIO(second))
        assert likeness(read(io.BytesIO(first + second))[-30500:], alone[-30000:]) > 0.9


def test_joined_mp3s_lose_their_padding_or_say_that_they_keep_it():
    data = encoded(murmur(2), "mp3", "libmp3lame", 16000)
    np.testing.assert_array_equal(read(io.BytesIO(data * 2)), np.tile(read(io.BytesIO(data)), 2))
    (warning,) = warned(read, Trickle(data * 2))[1]
    assert "joined to another file at 0:02" in warning


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_a_wav_is_read_past_a_size_that_its_recorder_did_not_update(kind):
    data = bytearray(wav(murmur(3)))
    struct.pack_into("<I", data, 4, 36 + 32000)
    struct.pack_into("<I", data, 40, 32000)
    np.testing.assert_allclose(read(kind(bytes(data))), murmur(3), atol=1e-4)


def test_a_companded_wav_and_a_flac_are_read_past_a_stale_length():
    companded, flac = (
        sound_file(murmur(3), 16000, "WAV", "ULAW"),
        sound_file(murmur(3), 16000, "FLAC"),
    )
    for data, at, size in (
        (companded, companded.index(b"data") + 4, struct.pack("<I", 16000)),
        (flac, 22, struct.pack(">I", 16000)),
    ):
        stale = data[:at] + size + data[at + 4 :]
        np.testing.assert_array_equal(read(io.BytesIO(stale)), read(io.BytesIO(data)))


def test_what_a_header_hides_and_cannot_be_read_is_warned_of():
    aiff, mp3 = sound_file(chirp(), 16000, "AIFF"), encoded(murmur(4), "mp3", "libmp3lame", 16000)
    for data in (aiff + pcm(murmur(1)), wav(chirp()) + mp3):
        samples, (warning,) = warned(read, io.BytesIO(data))
        assert len(samples) == 32000 and "cannot be read past the sound at 0:02.0" in warning


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_an_ogg_segment_that_ends_with_a_whole_page_gets_no_warning(kind):
    data = encoded(murmur(4, 48000), "ogg", "libopus")
    assert len(read(kind(data[: data.rindex(b"OggS")]))) > 2 * 16000


@pytest.mark.parametrize(("rate", "seconds"), [(8000, 1.3), (16000, 4), (44100, 2.7)])
def test_a_whole_wma_gets_no_warning_and_half_of_one_does(rate, seconds):
    data = encoded(murmur(seconds, rate), "asf", "wmav2", rate, options={"b": "32000"})
    assert len(read(io.BytesIO(data))) == pytest.approx(seconds * 16000, abs=2048)  # 2 frames
    (warning,) = warned(read, io.BytesIO(data[: len(data) // 2]))[1]
    assert "cut short" in warning


def test_tags_and_padding_after_the_sound_get_no_warning():
    cover = np.random.default_rng(0).integers(0, 255, 9000, np.uint8).tobytes()
    ape = b"APETAGEX" + bytes(24) + cover + b"APETAGEX" + bytes(24)
    id3 = b"id3 " + struct.pack("<I", len(cover)) + cover
    mp3 = encoded(chirp(), "mp3", "libmp3lame", 16000)
    bare = encoded(chirp(), "mp3", "libmp3lame", 16000, muxer={"write_xing": "0"})
    for data, trailer in (
        (mp3, ape),
        (bare, ape),
        (bare, bytes(2000)),
        (wav(chirp()), id3),
        (wav(chirp()), bytes(2000)),
    ):
        np.testing.assert_array_equal(
            read(io.BytesIO(data + trailer))[:32000], read(io.BytesIO(data))[:32000]
        )
