import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import runner
from runner.audio import AudioOptions, TooLongError, open_audio
from support.media import Trickle, chirp, encoded, likeness, murmur, read, tracks, warned, wav

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")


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
    samples, _ = warned(read, np.stack([left, right], axis=1))
    assert min(likeness(half, chirp()) for half in np.split(samples, 2)) > 0.99


def test_a_channel_that_turns_over_midway_is_followed():
    signal = chirp(10)
    samples = read(np.stack([signal, np.r_[signal[:32000], -signal[32000:]]], axis=1))
    np.testing.assert_allclose(samples[-80000:], signal[-80000:], atol=1e-6)


def test_opposite_offsets_do_not_make_a_channel_look_inverted():
    voice = 0.1 * murmur(2)
    np.testing.assert_allclose(read(np.stack([voice + 0.03, voice - 0.03], 1)), voice, atol=1e-6)


def test_an_inverted_voice_survives_louder_hum_that_both_channels_share():
    voice, hum = 0.3 * murmur(3), 0.3 * np.sin(2 * np.pi * 50 * np.arange(48000) / 16000)
    samples = read(np.stack([hum + voice, hum - voice], axis=1))
    np.testing.assert_allclose(samples[8000:], voice[8000:], atol=1e-6)  # from its first syllable


def surround(centre, rest):
    return np.stack([rest, rest, centre, rest, rest, rest], axis=1)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("matroska", "flac"), ("matroska", "pcm_s16le")],
)
def test_the_centre_of_a_surround_track_is_heard_over_the_rest(container, codec):
    voice, noise = murmur(3), murmur(3, seed=1)
    data = encoded(surround(voice, noise), container, codec, 16000, layout="5.1")
    assert likeness(read(io.BytesIO(data)), voice) > 0.97


def test_a_surround_track_with_a_silent_centre_loses_no_level():
    voice = murmur(2)
    np.testing.assert_allclose(read(surround(0 * voice, voice)), voice, atol=1e-6)


def call():
    """Two people who take turns, and speak at once in the middle."""
    return np.stack(
        [np.r_[murmur(3), np.zeros(32000)], np.r_[np.zeros(32000), murmur(3, seed=1)]], axis=1
    )


def test_a_voice_on_each_channel_gets_a_hint_unless_a_channel_is_chosen():
    (hint,) = warned(read, call())[1]
    assert "each" in hint
    np.testing.assert_allclose(read(call(), channel=2), call()[:, 1], atol=1e-7)


@pytest.mark.parametrize(
    "make",
    [
        lambda one, other: [one + 0.3 * other, 0.3 * one + other],  # panned apart
        lambda one, other: [one, np.roll(one, 90)],  # microphones far apart
        lambda one, other: [one, np.random.default_rng(0).normal(0, 0.001, len(one))],  # hiss
        lambda one, other: [one, 0 * one],
    ],
)
def test_ordinary_stereo_gets_no_hint(make):
    assert warned(read, np.stack(make(*call().T), axis=1))[1] == []


@pytest.mark.parametrize("kind", [io.BytesIO, Trickle])
@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), ("matroska", "flac")])
def test_each_channel_is_a_stream_of_its_own(kind, container, codec):
    voices = [murmur(3, 44100, seed) for seed in (0, 1)]
    data = encoded(np.stack(voices, axis=1), container, codec, 44100, layout="stereo")
    with (
        open_audio(kind(data), AudioOptions(channel="each")) as audio,
        ThreadPoolExecutor() as pool,
    ):
        streams = list(pool.map(list, audio.streams()))
    for stream, voice in zip(streams, voices, strict=True):
        samples = np.concatenate([block.samples for block in stream])
        np.testing.assert_allclose(samples, read(io.BytesIO(wav(voice, 44100))), atol=1e-4)


def test_an_error_reaches_every_channel():
    with open_audio(call(), AudioOptions(channel="each"), max_seconds=1) as audio:
        for stream in audio.streams():
            with pytest.raises(TooLongError):
                list(stream)


def test_a_channel_that_goes_away_midway_is_silent_with_a_warning():
    samples, (warning,) = warned(read, Trickle(wav(call()) + wav(chirp())), channel=2)
    assert "number of channels at 0:05.0" in warning
    assert len(samples) == 7 * 16000 and not samples[80000:].any()


def test_the_default_track_is_read_and_the_others_are_named():
    data = tracks({"eng": murmur(1), "deu": chirp(1), "fra": murmur(1, seed=1)}, default=1)
    samples, (warning,) = warned(read, io.BytesIO(data))
    np.testing.assert_allclose(samples, chirp(1), atol=1e-4)
    assert "using track 2 (deu), and not 1 (eng), 3 (fra)" in warning
    np.testing.assert_allclose(read(Trickle(data), track=3), murmur(1, seed=1), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: wav(call()), {"channel": 3}, "no channel 3; it has 2"),
        (lambda: wav(chirp()), {"track": 2}, "no audio track 2; it has 1"),
        (lambda: tracks({"eng": chirp(), "deu": chirp()}), {"track": 3}, "track 3; it has 2"),
    ],
)
def test_a_missing_track_or_channel_is_refused_on_opening(make, options, reason):
    with pytest.raises(runner.InputError, match=reason):
        open_audio(io.BytesIO(make()), AudioOptions(**options))
