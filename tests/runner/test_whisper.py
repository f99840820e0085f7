"""The Python API, on Whisper's real weights where they can be had."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.models.whisper.languages import LANGUAGES
from runner.speech.model import WhisperModel
from runner.speech.scheduler import Scheduler
from runner.weights.whisper import open_whisper
from support import ROOT
from support.checkpoints import whisper_tokenizer, write_whisper
from support.speech import (
    HELLO,
    HELLO_WORDS,
    RATE,
    RunsAhead,
    assert_well_formed,
    hiss,
    melody,
    read,
    silence,
    spoken,
    tone,
    whisper_of,
)

OPENAIS = {"vad": False, "fallback": False}
# openai-whisper 20250625 with tiny on samples/hello.wav.
HELLO_TOKENS = (50364, 2425, 293, 2928, 13, 639, 2099, 6613, 390, 1027, 538, 257, 3820, 13, 50564)
HELLO_SCORES = {"avg_logprob": -0.35909, "no_speech_prob": 0.02472, "compression_ratio": 0.91304}
HELLO_STARTS = [0.0, 0.62, 1.0, 1.84, 2.02, 2.36, 2.74, 3.12, 3.34, 3.58, 3.78]
HELLO_ENDS = [0.62, 1.0, 1.38, 2.02, 2.36, 2.74, 3.12, 3.34, 3.58, 3.78, 4.06]
JFK_WORDS = (
    "and so my fellow americans ask not what your country can do for you "
    "ask what you can do for your country"
)


def shortened(checkpoint, tokens):
    """The same model, with room for only this many tokens a window."""
    name = "decoder.positional_embedding"
    positions = checkpoint.tensors[name][: 2 * tokens]
    return replace(checkpoint, tensors={**checkpoint.tensors, name: positions})


@pytest.fixture(scope="module")
def tiny(whisper_tiny):
    return runner.load_whisper(whisper_tiny, precision="float32")


@pytest.fixture(scope="module")
def published(whisper_tiny):
    if whisper_tiny != "tiny":
        pytest.skip("exact numbers need the published weights")


@pytest.fixture(scope="module")
def expected(speech_fixtures, published):
    return json.loads((speech_fixtures / "expected.json").read_text("utf-8"))["models"]


@pytest.fixture(scope="module")
def manifest(speech_fixtures):
    lines = (speech_fixtures / "manifest.jsonl").read_text("utf-8").splitlines()
    return {entry["file"]: entry for entry in map(json.loads, lines)}


@pytest.fixture(scope="module")
def random_whisper(tmp_path_factory):
    return runner.load_whisper(str(write_whisper(tmp_path_factory.mktemp("whisper"))))


def test_every_backend_gives_openais_tokens_scores_and_word_times(backend_name, published):
    whisper = runner.load_whisper("tiny", backend=backend_name, precision="float32")
    [segment] = whisper.transcribe(HELLO, word_timestamps=True, **OPENAIS)
    assert segment.tokens == HELLO_TOKENS
    scores = {name: getattr(segment, name) for name in HELLO_SCORES}
    assert scores == pytest.approx(HELLO_SCORES, abs=1e-3)
    assert [word.start for word in segment.words] == pytest.approx(HELLO_STARTS, abs=0.021)
    assert [word.end for word in segment.words] == pytest.approx(HELLO_ENDS, abs=0.021)
    assert segment.words[0].probability == pytest.approx(0.51495, abs=1e-3)


@pytest.mark.slow
def test_every_backend_takes_float64_audio_with_beams_and_words(backend_name, whisper_tiny):
    whisper = runner.load_whisper(whisper_tiny, backend=backend_name)
    transcription = whisper.transcribe(read().astype(float), beam_size=2, word_timestamps=True)
    segments = list(transcription)
    assert (spoken(segments), transcription.language) == (HELLO_WORDS, "en")
    assert_well_formed(segments, transcription.duration)
    timings = transcription.timings
    assert 0 < timings["encode_s"] + timings["decode_s"] < timings["transcribe_s"]


@pytest.mark.parametrize("beam_size", [1, 3])
def test_running_ahead_gives_the_same_tokens_on_a_real_cache(tmp_path, beam_size):
    checkpoint = shortened(open_whisper(str(write_whisper(tmp_path, width=64, layers=1))), 30)
    results = []
    for backend in (open_backend("cpu"), RunsAhead()):
        whisper = whisper_of(checkpoint, backend)
        segments = whisper.transcribe(HELLO, beam_size=beam_size, **OPENAIS)
        results.append(next(segments).tokens)
    assert len(results[0]) > 3
    assert results[0] == results[1]


def assert_tokens_as_expected(whisper, folder, entries, expected):
    for entry in entries:
        path, wanted = folder / entry["file"], expected["files"][entry["file"]]["segments"]
        found = list(whisper.transcribe(path, language=entry["language"], **OPENAIS))
        assert [list(s.tokens) for s in found] == [s["tokens"] for s in wanted], entry["file"]
        for segment, other in zip(found, wanted, strict=True):
            assert (segment.seek, segment.text) == (other["seek"], other["text"])
            times = other["start"], min(other["end"], entry["seconds"])
            assert (segment.start, segment.end) == pytest.approx(times, abs=0.011)
            assert segment.avg_logprob == pytest.approx(other["avg_logprob"], abs=1e-3)


def test_sequential_decoding_gives_openais_tokens(tiny, speech_fixtures, manifest, expected):
    entries = [manifest[name] for name in ("long/two-chapters.flac", "languages/zh.flac")]
    assert_tokens_as_expected(tiny, speech_fixtures, entries, expected["tiny"])


@pytest.mark.slow
@pytest.mark.parametrize("size", ["tiny", "base"])
def test_every_fixture_gives_openais_tokens(size, speech_fixtures, manifest, expected):
    entries = [entry for name, entry in manifest.items() if name != "jfk.flac"]
    whisper = runner.load_whisper(size, precision="float32")
    assert_tokens_as_expected(whisper, speech_fixtures, entries, expected[size])


@pytest.mark.parametrize("size", ["tiny", pytest.param("base", marks=pytest.mark.slow)])
@pytest.mark.parametrize("vad", [True, False])
def test_word_times_are_within_40_ms_of_openais(size, vad, speech_fixtures, expected):
    whisper = runner.load_whisper(size, precision="float32")
    samples = read(speech_fixtures / "jfk-16k.flac")
    segments = whisper.transcribe(samples, vad=vad, word_timestamps=True)
    words = [word for segment in segments for word in segment.words]
    for word, other in zip(words, expected[size]["files"]["jfk-16k.flac"]["words"], strict=True):
        assert word.word == other["word"]
        assert word.end == pytest.approx(other["end"], abs=0.04)
        if vad and word.start > other["start"] + 0.04:  # OpenAI's starts on the far side of a pause
            passed = samples[round(other["start"] * RATE) : round(word.start * RATE)]
            assert (word.word, passed.std() < samples.std() / 5) == (" ask", True)
        else:
            assert word.start == pytest.approx(other["start"], abs=0.04)
        assert word.probability == pytest.approx(other["probability"], abs=0.01)


@pytest.mark.slow
def test_five_beams_give_openais_text(tiny, speech_fixtures, published):
    stored = json.loads((ROOT / "tests/data/whisper/beam5.json").read_text("utf-8"))
    for name, other in stored["files"].items():
        path = speech_fixtures / name
        segments = tiny.transcribe(path, language=other["language"], beam_size=5, **OPENAIS)
        assert "".join(segment.text for segment in segments) == other["text"]


@pytest.mark.slow
def test_three_minutes_take_few_windows_and_any_batch_size(tiny, speech_fixtures):
    path = speech_fixtures / "long/two-chapters.flac"
    batched = list(tiny.transcribe(path))
    assert len({segment.seek for segment in batched}) <= 8
    assert_well_formed(batched, 186.5)
    if tiny.backend in ("cpu", "accelerate"):  # on a GPU, near-ties may flip
        assert list(tiny.transcribe(path, batch_size=1)) == batched


def test_windows_of_a_batch_do_not_affect_each_other(whisper_tiny):
    whisper = runner.load_whisper(whisper_tiny)
    audio = np.r_[read(), silence(31), read()[: 2 * RATE] / 3]
    together, apart = (list(whisper.transcribe(audio, batch_size=size)) for size in (8, 1))
    assert len({segment.seek for segment in together}) >= 2
    assert spoken(together) == spoken(apart)
    assert together == apart or whisper.backend not in ("cpu", "accelerate")


@pytest.mark.parametrize(
    "sound", [silence(1.2), silence(60), hiss(60, 0.003), tone(20), melody(20)]
)
def test_nothing_is_invented_where_nobody_speaks(tiny, sound):
    transcription = tiny.transcribe(sound)
    with pytest.warns(runner.RunnerWarning, match="gave no text"):
        assert list(transcription) == []
    assert (transcription.duration, transcription.language) == (len(sound) / RATE, None)


@pytest.mark.parametrize("gap", [silence(45), silence(20), hiss(20, 0.01), tone(90)])
def test_no_segment_falls_in_a_gap_between_two_phrases(tiny, gap):
    second, length = (len(read()) + len(gap)) / RATE, len(read()) / RATE
    segments = list(tiny.transcribe(np.r_[read(), gap, read(), silence(20)], language="en"))
    before = [segment for segment in segments if segment.end < length + 0.5]
    after = [s for s in segments if second - 0.5 < s.start and s.end < second + length + 0.5]
    assert before + after == segments
    assert spoken(before) == spoken(after) == HELLO_WORDS


def test_a_sentence_broken_by_a_long_silence_becomes_two_segments(tiny):
    cut = round(2.82 * RATE)  # after "recording"
    audio = np.r_[read()[:cut], silence(20), read()[cut:]]
    segments = list(tiny.transcribe(audio, language="en", word_timestamps=True))
    assert spoken(segments) == HELLO_WORDS
    assert spoken(s for s in segments if s.start > 22) == "was made by a computer"
    assert all(segment.end < 3.5 or segment.start > 22 for segment in segments)
    assert_well_formed(segments, 24.6)


def test_quiet_speech_survives_between_loud_speech(tiny, speech_fixtures):
    loud = read(speech_fixtures / "jfk-16k.flac")
    audio = np.r_[loud, read() / 200, loud[: 5 * RATE]]
    assert f"country {HELLO_WORDS} and so" in spoken(tiny.transcribe(audio, language="en"))


def test_the_sample_is_heard_far_below_itself(tiny):
    audio = np.r_[read(), silence(0.5), read() / 100, silence(0.5), read()]
    assert spoken(tiny.transcribe(audio, language="en")) == " ".join([HELLO_WORDS] * 3)


def test_speech_after_the_token_limit_is_not_lost(whisper_tiny, speech_fixtures):
    checkpoint = shortened(open_whisper(whisper_tiny), tokens=16)
    whisper = whisper_of(checkpoint, open_backend())
    segments = list(whisper.transcribe(speech_fixtures / "jfk-16k.flac", language="en"))
    assert spoken(segments) == JFK_WORDS
    assert len({segment.seek for segment in segments}) == 2


def test_a_single_short_word_is_transcribed(tiny):
    assert spoken(tiny.transcribe(read()[: round(0.68 * RATE)], language="en")) == "hello"


@pytest.mark.parametrize("vad", [True, False])
def test_a_silent_intro_does_not_decide_the_language(tiny, speech_fixtures, vad):
    german = read(speech_fixtures / "languages/de.flac")
    transcription = tiny.transcribe(np.r_[silence(40), german], vad=vad)
    segments = list(transcription)
    assert transcription.language == "de"
    if vad:
        plain = list(tiny.transcribe(german))
        assert segments[0].start == pytest.approx(plain[0].start + 40, abs=0.5)
        assert segments[-1].end == pytest.approx(plain[-1].end + 40, abs=0.5)


def test_translation_is_into_english(tiny, speech_fixtures):
    transcription = tiny.transcribe(speech_fixtures / "languages/es.flac", task="translate")
    assert "the amount of people" in spoken(transcription)
    assert transcription.language == "es"


def test_japanese_words_are_whole_characters(tiny, speech_fixtures):
    transcription = tiny.transcribe(speech_fixtures / "languages/ja.flac", word_timestamps=True)
    segments = list(transcription)
    words = [word.word for segment in segments for word in segment.words]
    assert transcription.language == "ja"
    assert len(words) > 20
    assert "\ufffd" not in "".join(words)
    assert_well_formed(segments, transcription.duration)


def test_word_times_need_no_list_of_alignment_heads(whisper_tiny):
    whisper = whisper_of(replace(open_whisper(whisper_tiny), settings={}), open_backend())
    [segment] = whisper.transcribe(HELLO, word_timestamps=True)
    assert [word.end for word in segment.words] == pytest.approx(HELLO_ENDS, abs=0.3)


def test_a_transcription_may_move_between_threads(tiny):
    transcription = tiny.transcribe(np.r_[read(), silence(31), read()], language="en")
    segments = [next(transcription)]
    with ThreadPoolExecutor(1) as other:
        segments += other.submit(list, transcription).result()
    assert spoken(segments) == f"{HELLO_WORDS} {HELLO_WORDS}"


@pytest.mark.parametrize("backend", [open_backend, RunsAhead])
@pytest.mark.slow
def test_each_step_may_be_taken_by_another_thread(whisper_tiny, backend, monkeypatch):
    def in_a_new_thread(scheduler, step=Scheduler.step):
        with ThreadPoolExecutor(1) as other:
            other.submit(step, scheduler).result()

    monkeypatch.setattr(Scheduler, "step", in_a_new_thread)
    whisper = whisper_of(open_whisper(whisper_tiny), backend())
    assert spoken(whisper.transcribe(HELLO, word_timestamps=True)) == HELLO_WORDS


@pytest.mark.parametrize("reads_ahead", [False, True])
def test_a_finished_transcription_holds_none_of_the_engines_caches(tiny, reads_ahead, monkeypatch):
    monkeypatch.setattr(WhisperModel, "reads_ahead", reads_ahead)
    transcription = tiny.transcribe(HELLO)
    engine = weakref.ref(transcription._scheduler.engine)
    transcription.read()
    assert engine() is None


@pytest.mark.slow
def test_mlx_memory_levels_off_over_200_clips(tiny):
    used = []
    for length in np.random.default_rng(0).permutation(200):
        clip = np.resize(read(), RATE + 997 * length)
        list(tiny.transcribe(clip, language="en", word_timestamps=True, fallback=False))
        used.append(mx.get_active_memory() + mx.get_cache_memory())
    assert max(used[100:]) < 1.1 * max(used[:100])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "sing"}, "unknown task"),
        ({"language": "elvish"}, "unknown language"),
        ({"language": "yue"}, "no token for cantonese"),
        ({"batch_size": 0}, "batch size must be a whole number from 1 to 64"),
        ({"beam_size": 17}, "beam size must be a whole number from 1 to 16"),
        ({"seed": -1}, "seed"),
        ({"raw_rate": 5}, "raw rate"),
        ({"vad": False, "batch_size": 4}, "no batches"),
        ({"vad": False, "live": True}, "needs voice detection"),
        ({"live": True, "batch_size": 2}, "a phrase at a time"),
        ({"language": "en,yue"}, "no token for cantonese"),
        ({"vad_threshold": 2}, "vad threshold must be a number from 0 to 1"),
        ({"vad": False, "vad_threshold": 0.2}, "needs voice detection"),
        ({"temperature": 0.5, "beam_size": 2}, "temperature 0"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_at_once(random_whisper, options, message):
    with pytest.raises(runner.UsageError, match=message):
        random_whisper.transcribe("never-opened.wav", **options)


def test_a_model_with_a_shortened_decoder_says_that_it_cannot_translate(tmp_path):
    checkpoint = open_whisper(str(write_whisper(tmp_path)))
    tensors = {k: v for k, v in checkpoint.tensors.items() if "decoder.blocks.1." not in k}
    whisper = whisper_of(replace(checkpoint, tensors=tensors), open_backend())
    with pytest.raises(runner.UsageError, match="cannot translate"):
        whisper.transcribe(HELLO, task="translate")


def test_an_english_only_model_takes_no_other_language(tmp_path):
    write_whisper(tmp_path, width=64, layers=1, vocabulary=51864)
    (tmp_path / "tokenizer.json").write_bytes(whisper_tokenizer(51864, list(LANGUAGES)[:99]))
    whisper = runner.load_whisper(str(tmp_path))
    assert whisper.transcribe(HELLO).language == "en"
    with pytest.raises(runner.UsageError, match="only English"):
        whisper.transcribe(HELLO, language="de")
    with pytest.raises(runner.UsageError, match="cannot translate"):
        whisper.transcribe(HELLO, task="translate")


@pytest.mark.parametrize("vad", [True, False])
def test_random_weights_with_128_bins_still_give_well_formed_segments(tmp_path, vad):
    whisper = runner.load_whisper(str(write_whisper(tmp_path, width=64, layers=1, mel_bins=128)))
    segments = list(whisper.transcribe(HELLO, vad=vad, word_timestamps=True))
    assert segments
    assert_well_formed(segments, 4.53)


def test_a_closed_transcription_gives_nothing(tiny):
    with tiny.transcribe(HELLO) as transcription:
        assert repr(transcription).startswith("<Transcription at 0.0")
    assert list(transcription) == []
