import io
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import runner
from support.media import (
    CONTAINERS,
    HELLO,
    Trickle,
    chirp,
    encoded,
    likeness,
    pcm,
    read,
    sound_file,
    wav,
)

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")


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


def test_raw_pcm_is_read_at_the_given_rate():
    wanted = read(io.BytesIO(wav(chirp(rate=8000), 8000)))
    np.testing.assert_array_equal(read(Trickle(pcm(chirp(rate=8000))), raw_rate=8000), wanted)
    with pytest.raises(runner.InputError, match="leave out `raw_rate=`"):
        read(HELLO, raw_rate=16000)


def test_arrays_of_floats_and_integers_agree():
    np.testing.assert_allclose(read(np.frombuffer(pcm(chirp()), "<i2")), read(chirp()), atol=1e-4)
    assert len(read(np.zeros(0))) == 0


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


def test_a_16_khz_wav_imports_no_decoder_or_resampler():
    script = (
        f"import sys, runner.audio; list(runner.audio.open_audio({str(HELLO)!r}));"
        "print({'av', 'soxr', 'soundfile'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("container", ["wav", "nut"])
def test_64_bit_integer_samples_are_read(container):
    data = encoded(chirp(), container, "pcm_s64le", 16000)
    np.testing.assert_allclose(read(io.BytesIO(data)), chirp(), atol=1e-6)


def test_dsdiff_is_read():
    def chunk(tag, body):
        return tag + struct.pack(">Q", len(body)) + body

    # One-bit samples whose running sum follows the signal's.
    bits = np.diff(np.floor(np.cumsum(chirp(0.7, 2_822_400) / 2 + 0.5)), prepend=0)
    rate, channels = chunk(b"FS  ", struct.pack(">I", 2_822_400)), chunk(b"CHNL", b"\0\1C   ")
    properties = chunk(b"PROP", b"SND " + rate + channels + chunk(b"CMPR", b"DSD \0\0"))
    sound = chunk(b"DSD ", np.packbits(bits > 0).tobytes())
    data = chunk(b"FRM8", b"DSD " + chunk(b"FVER", b"\1\5\0\0") + properties + sound)
    assert likeness(read(Trickle(data, 50_000)), chirp(0.7)) > 0.99


def test_the_pauses_of_an_amr_file_keep_their_length():
    speech, comfort_noise, no_data = b"\x3c" + bytes(31), b"\x44" + bytes(5), b"\x7c"
    data = b"#!AMR\n" + speech * 25 + comfort_noise + no_data * 24 + speech * 50
    assert len(read(io.BytesIO(data))) == 32000
