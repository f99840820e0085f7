import gzip
import io
import socket
import struct
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import soundfile

import runner
from runner.audio import AudioOptions, open_audio
from support.media import HELLO, UNKNOWN, Trickle, chirp, encoded, fed, pcm, wav

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")

CONTAINERS = [
    ("mp4", "aac"),
    ("adts", "aac"),
    ("mp3", "libmp3lame"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
    ("matroska", "flac"),
    ("mpegts", "mp2"),
    ("flac", "flac"),
    ("wav", "libmp3lame"),
]


def read(source, raw_rate=None):
    with open_audio(source, AudioOptions(raw_rate=raw_rate)) as audio:
        blocks = list(audio)
    assert all(block.dtype == np.float32 and block.ndim == 1 and len(block) for block in blocks)
    return np.concatenate([np.zeros(0, np.float32), *blocks])


def sound_file(samples, rate, container, subtype=None):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=container)
    return buffer.getvalue()


def likeness(samples, wanted, most_lag=1200):
    """The best correlation within a codec's delay."""
    part = wanted[: len(wanted) - most_lag]
    lag = np.argmax(np.correlate(samples[: 8000 + most_lag], part[:8000]))
    return np.corrcoef(samples[lag : lag + len(part)], part)[0, 1]


@pytest.mark.parametrize(
    ("container", "subtype"),
    [
        *(("WAV", name) for name in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        ("WAV", "ULAW"),
        ("WAVEX", "PCM_24"),
        ("RF64", "PCM_16"),
        ("FLAC", "PCM_24"),
        ("AIFF", "PCM_16"),
        ("CAF", "ALAC_16"),
    ],
)
def test_samples_are_libsndfiles_from_a_file_an_object_or_a_pipe(tmp_path, container, subtype):
    data = sound_file(chirp(), 16000, container, subtype)
    wanted = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    (path := tmp_path / "misleading.raw").write_bytes(data)
    for source in (path, io.BytesIO(data), Trickle(data)):
        np.testing.assert_array_equal(read(source), wanted)


@pytest.mark.parametrize(("container", "codec"), CONTAINERS)
def test_compressed_audio_is_told_by_content_also_on_a_pipe(tmp_path, container, codec):
    data = encoded(chirp(rate=48000), container, codec)
    (path := tmp_path / "misleading.wav").write_bytes(data)
    for source in (path, io.BytesIO(data), Trickle(data)):
        samples = read(source)
        assert len(samples) == pytest.approx(32000, abs=1200)
        assert likeness(samples, chirp()) > 0.99


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000, 192000])
def test_any_rate_gives_the_same_signal_at_16_khz(rate):
    samples = read(io.BytesIO(wav(chirp(rate=rate), rate)))
    assert len(samples) == 32000
    np.testing.assert_allclose(samples[400:-400], chirp()[400:-400], atol=2e-4)


def test_tones_above_8_khz_do_not_fold_into_speech():
    tone = 0.5 * np.sin(2 * np.pi * 15000 * np.arange(48000) / 48000)
    assert np.abs(read(io.BytesIO(wav(tone, 48000)))[400:-400]).max() < 1e-3


@pytest.mark.parametrize(
    "gains", [(1, 1), (1, -1), (0, 1), (1, 0), (0, 0, 1, 0, 0, 0), (1, -1, 1, -1), (1, 0, -1)]
)
def test_inverted_and_silent_channels_lose_no_level(gains):
    samples = read(np.outer(chirp(), gains))
    np.testing.assert_allclose(samples * np.sign(samples @ chirp()), chirp(), atol=1e-6)


def test_ordinary_stereo_gives_the_mean():
    stereo = np.random.default_rng(0).normal(0, 0.1, (32000, 2)) + chirp()[:, None]
    np.testing.assert_allclose(read(stereo), stereo.mean(axis=1), atol=1e-6)


def test_a_speaker_on_each_channel_is_heard():
    left, right = np.r_[chirp(), np.zeros(32000)], np.r_[np.zeros(32000), 0.05 * chirp()]
    samples = read(np.stack([left, right], axis=1))
    assert min(likeness(half, chirp()) for half in np.split(samples, 2)) > 0.99


def test_a_channel_that_turns_over_midway_is_followed():
    signal = chirp(10)
    samples = read(np.stack([signal, np.r_[signal[:32000], -signal[32000:]]], axis=1))
    np.testing.assert_allclose(samples[-80000:], signal[-80000:], atol=1e-6)


@pytest.mark.parametrize("size", [UNKNOWN, 0, 0x7FFFF000, 0x80000000])
def test_a_wav_of_unknown_length_gives_the_same_samples_from_every_kind_of_pipe(tmp_path, size):
    stereo = np.stack([chirp(rate=44100), -0.7 * chirp(rate=44100)], axis=1)
    wanted, data = read(io.BytesIO(wav(stereo, 44100))), wav(stereo, 44100, size)
    with fed(data, tmp_path / "fifo") as fifo, fed(data) as substitution:
        for source in (io.BytesIO(data), Trickle(data), Trickle(data, 99), fifo, substitution):
            np.testing.assert_array_equal(read(source), wanted)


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


def test_raw_pcm_is_read_at_the_given_rate():
    wanted = read(io.BytesIO(wav(chirp(rate=8000), 8000)))
    np.testing.assert_array_equal(read(Trickle(pcm(chirp(rate=8000))), 8000), wanted)
    with pytest.raises(runner.InputError, match="leave out --raw-rate"):
        read(HELLO, 16000)


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (48000, 2)])
def test_a_live_pipe_is_held_back_by_under_a_fifth_of_a_second(rate, channels):
    pipe = Trickle(wav(np.outer(chirp(rate=rate), np.ones(channels)), rate, UNKNOWN), most=640)
    given = 0
    with open_audio(pipe) as audio:
        assert (audio.duration, audio.rereadable) == (None, False)
        for block in audio:
            assert pipe.taken / (2 * channels * rate) - given / 16000 < 0.2
            given += len(block)
    assert given == 32000


def test_memory_does_not_grow_with_length():
    def peak(seconds):
        data = io.BytesIO(wav(np.zeros((48000 * seconds, 2)), 48000))
        tracemalloc.start()
        with open_audio(data) as audio:
            assert sum(map(len, audio)) == 16000 * seconds
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(60) < 1.15 * peak(6)


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), *CONTAINERS[::7]])
def test_a_file_can_be_read_again_and_a_pipe_cannot(tmp_path, container, codec):
    data = encoded(chirp(rate=48000), container, codec)
    (path := tmp_path / "a").write_bytes(data)
    with path.open("rb") as file, open_audio(file) as audio:
        assert (audio.name, audio.rereadable) == (str(path), True)
        assert audio.duration == pytest.approx(2, abs=0.05)
        next(iter(audio))
        np.testing.assert_array_equal(np.concatenate(list(audio)), read(path))
    with open_audio(Trickle(wav(chirp()))) as audio:
        list(audio)
        with pytest.raises(runner.InputError, match="only once"):
            list(audio)


def test_a_file_object_is_read_from_where_it_stands_and_left_open(tmp_path):
    data = sound_file(chirp(), 16000, "FLAC")
    (tmp_path / "a").write_bytes(b"prefix" + data)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"prefix" + data))
    for opener, name in ((open, "a"), (gzip.open, "a.gz")):
        with opener(tmp_path / name, "rb") as file:
            file.read(6)
            np.testing.assert_array_equal(read(file), read(io.BytesIO(data)))
            assert not file.closed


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


def test_joined_files_are_read_to_the_end():
    mp3s = (encoded(chirp(rate=rate), "mp2", "mp2", rate) for rate in (44100, 32000))
    assert len(read(io.BytesIO(b"".join(mp3s)))) == pytest.approx(64000, abs=2400)
    oggs = (encoded(chirp(rate=48000), "ogg", "libopus") for _ in range(2))
    assert len(read(io.BytesIO(b"".join(oggs)))) == pytest.approx(64000, abs=2400)


def test_sound_that_starts_late_and_ends_early_keeps_the_videos_clock():
    samples = read(io.BytesIO(encoded(chirp(rate=48000), "matroska", "flac", video=9, delay=3)))
    assert not samples[:47000].any()
    assert likeness(samples[48000:], chirp()) > 0.99


def test_samples_that_are_not_finite_become_silence():
    samples = chirp()
    samples[[5, 6, 7, 8]] = np.nan, np.inf, -np.inf, 1e300
    for source in (samples, io.BytesIO(sound_file(samples, 16000, "WAV", "DOUBLE"))):
        with pytest.warns(runner.RunnerWarning, match="not finite"):
            mended = read(source)
        np.testing.assert_allclose(mended, np.where(np.abs(samples) < 1, samples, 0), atol=1e-7)


def test_arrays_of_floats_and_integers_agree():
    np.testing.assert_allclose(read(np.frombuffer(pcm(chirp()), "<i2")), read(chirp()), atol=1e-4)
    assert len(read(np.zeros(0))) == 0


@pytest.mark.parametrize(
    "source", [np.zeros((2, 16000)), np.zeros(9, complex), np.zeros(()), b"RIFF", io.StringIO("x")]
)
def test_a_source_of_the_wrong_kind_is_a_usage_error(source):
    with pytest.raises(runner.UsageError, match="must be"):
        open_audio(source)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"<!DOCTYPE html><html>Not found</html>\n", "not audio or video"),
        (lambda: wav(chirp())[:26], "inside its WAV header"),
        (lambda: wav(chirp(), rate=1), "sample rate is 1 Hz"),
        (lambda: wav(chirp(), rate=2**31), "sample rate is 2147483648 Hz"),
        (lambda: sound_file(chirp(), 2, "AIFF"), "sample rate is 2 Hz"),
        (lambda: wav(np.zeros((4, 999))), "999 channels"),
        (lambda: encoded(None, "mp4", None, video=1), "no audio track"),
    ],
)
def test_what_is_not_audio_is_refused_with_the_reason(make, reason):
    for source in (io.BytesIO(make()), Trickle(make())):
        with pytest.raises(runner.InputError, match=reason):
            read(source)


def test_no_other_file_or_url_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(encoded(chirp(rate=48000), "mp3", "libmp3lame"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n".format
        lists = {
            "a.ffconcat": "ffconcat version 1.0\nfile private.mp3\n",
            "b.m3u8": playlist(tmp_path / "private.mp3"),
            "c.m3u8": playlist(url),
        }
        sources = [url, "concat:private.mp3|private.mp3", "file:private.mp3"]
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            sources += [name, io.BytesIO(text.encode()), Trickle(text.encode())]
        for source in sources:
            with pytest.raises(runner.InputError):
                read(source)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_ctrl_c_while_a_decoder_waits_on_a_pipe_is_not_taken_for_the_end():
    class Interrupted(Trickle):
        def read(self, count):
            if self.taken > len(self.data) // 2:
                raise KeyboardInterrupt
            return super().read(count)

    with pytest.raises(KeyboardInterrupt):
        read(Interrupted(encoded(chirp(8, 48000), "ogg", "libopus")))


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


def test_a_16_khz_wav_imports_no_decoder_or_resampler():
    script = (
        f"import sys, runner.audio; list(runner.audio.open_audio({str(HELLO)!r}));"
        "print({'av', 'soxr', 'soundfile'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
def test_wavs_joined_by_cat_are_all_heard(kind):
    first, second = wav(chirp(1)), wav(chirp(2, 8000), 8000)
    joined = read(kind(first + b"LIST\4\0\0\0INFO" + second))
    np.testing.assert_array_equal(joined, np.r_[read(io.BytesIO(first)), read(io.BytesIO(second))])


def test_a_raw_rate_is_refused_for_audio_that_has_a_header():
    with pytest.raises(runner.InputError, match="own header"):
        read(io.BytesIO(sound_file(chirp(), 16000, "FLAC")), raw_rate=16000)


def test_floats_on_an_integer_scale_are_warned_of():
    with pytest.warns(runner.RunnerWarning, match="above full scale"):
        read(chirp() * 32767)


def test_an_mp3_with_a_latin_1_tag_is_read():
    data = encoded(chirp(rate=48000), "mp3", "libmp3lame")
    untagged = data[data.index(b"\xff\xfb") :]
    tag = b"TAG" + "Café".encode("latin-1").ljust(125, b"\0")
    assert likeness(read(io.BytesIO(untagged + tag)), chirp()) > 0.99
