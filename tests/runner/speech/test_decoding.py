"""Searching, fallback and both long-form modes, on a scripted network."""

import io
import json
import threading
import tracemalloc
import zlib
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import runner
from runner.speech import coverage, reading
from runner.speech import vad as vad_module
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.scheduler import Scheduler
from support.speech import RATE, RunsAhead, Scripted, assert_well_formed, read, silence

pytestmark = pytest.mark.filterwarnings("ignore:.*gave no text")
BOTH_MODES = pytest.mark.parametrize("vad", [True, False])


@pytest.fixture(autouse=True)
def _terse_scripts_pass(model, monkeypatch):
    """A script may give one letter for 30 s of speech. test_coverage.py tests the screen."""
    monkeypatch.setattr(coverage, "passes_screen", lambda *_: True)
    monkeypatch.setattr(coverage, "is_splittable", lambda _: False)
    monkeypatch.setattr(coverage, "is_covered", lambda *_: True)


def speech(seconds):
    return np.resize(read(), round(seconds * RATE))


class Pipe(io.RawIOBase):
    """Raw PCM that comes a little at a time, and can be read only once."""

    def __init__(self, samples, times=1, most=640):
        self.most = most
        self.pcm, self.sent = (samples * 32767).astype("<i2").tobytes(), 0
        self.size = times * len(self.pcm)

    @property
    def seconds(self):
        return self.sent / 2 / RATE

    def read(self, count):
        at = self.sent % len(self.pcm)
        data = self.pcm[at : at + min(count, self.most, self.size - self.sent)]
        self.sent += len(data)
        return data


def texts(segments):
    return [segment.text for segment in segments]


def babble(model, spread):
    """Logits that depend on the window and its tokens so far; the less spread, the less sure."""
    tokenizer = model.tokenizer

    def script(call):
        key = zlib.crc32(call.mel[:400].tobytes())
        draw = np.random.default_rng([key, *call.tokens])
        logits = draw.normal(0, spread, tokenizer.size)
        logits[tokenizer.eot :] -= 3 * spread
        logits[tokenizer.eot] = 100 * (len(call.tokens) - 6 - key % 9)
        return logits

    model.script = script
    return model


@pytest.mark.parametrize("options", [{}, {"beam_size": 3, "fallback": False}])
def test_neither_the_batch_nor_running_ahead_changes_the_result(random_folder, options):
    audio, results = np.concatenate([speech(22) * 0.9**at for at in range(3)]), []
    for backend, size in [(None, 1), (None, 8), (RunsAhead(), 2)]:
        model = babble(Scripted(random_folder, backend), spread=3)
        segments = list(model.transcribe(audio, batch_size=size, **options))
        results.append([(s.tokens, s.start, s.temperature) for s in segments])
    assert len({tokens for tokens, *_ in results[0]}) >= 3
    assert all(result == results[0] for result in results)


@BOTH_MODES
def test_fallback_depends_on_the_seed_and_not_on_earlier_inputs(model, vad):
    letters = model.tokens("ab")

    def script(call):  # greedily a loop, but nearly a coin's toss
        logits = np.full(model.tokenizer.size, -50.0)
        logits[[*letters, model.time(0)]] = 0.01, 0, -40
        logits[model.tokenizer.eot] = 50 * (len(call.tokens) - 40)
        return logits

    model.script = script
    alone = list(model.transcribe(read(), vad=vad))
    list(model.transcribe(speech(7), vad=vad))
    assert [segment.temperature > 0 for segment in alone] == [True]
    assert list(model.transcribe(read(), vad=vad)) == alone
    assert texts(model.transcribe(read(), vad=vad, seed=1)) != texts(alone)


def test_sampling_follows_the_tempered_distribution(model):
    letters = model.tokens("abcdefgh")

    def script(call):
        logits = np.full(model.tokenizer.size, -50.0)
        logits[[*letters, model.time(0)]] = [0.2, *[0] * 7, -40]
        return logits

    model.script = script
    seen, logits = [], model.logits
    model.logits = lambda *row: seen.append((len(model.prompts), row[2][-1:])) or logits(*row)
    list(model.transcribe(read(), vad=False))
    for attempt, share in [(2, np.e / (np.e + 7)), (6, 1.22 / 8.22)]:  # temperatures 0.2 and 1
        drawn = [last == letters[:1] for number, last in seen if number == attempt]
        assert len(drawn) == 224
        assert np.mean(drawn) == pytest.approx(share, abs=0.07)


def test_beams_find_what_greed_misses(model):
    a, b, c, d = model.tokens("abcd")
    chances = {(): {a: 0.6, b: 0.4}, (a,): {c: 0.55, d: 0.45}, (b,): {c: 1.0}}

    def script(call):
        if not call.tokens or len(call.tokens) > 2:
            return model.tokenizer.eot if call.tokens else model.time(0)
        logits = np.full(model.tokenizer.size, -50.0)
        for token, chance in chances.get(tuple(call.tokens[1:]), {}).items():
            logits[token] = np.log(chance)
        return logits

    model.script = script
    [greedy], [searched] = (model.transcribe(read(), beam_size=size) for size in (1, 2))
    assert (greedy.text, searched.text) == ("ac", "bc")
    assert searched.avg_logprob == pytest.approx(np.log(0.4) / 4)


@pytest.mark.parametrize("options", [{}, {"vad": False}, {"beam_size": 2}])
def test_a_loop_is_cut_and_the_next_window_starts_clean(model, options):
    loop, clean = model.tokens(0, " again" * 50), model.tokens(0, " clean", 4)
    model.script = lambda call: model.follow(loop if call.mel[:300].max() > 1 else clean, call)
    audio = np.r_[read(), silence(31 if options.get("vad", True) else 25.5), read() / 100]
    segments = list(model.transcribe(audio, **options))
    assert texts(segments) == [" again", " clean"]
    assert model.prompts[-1] == model.tokenizer.sot_sequence("en", "transcribe")
    assert_well_formed(segments, len(audio) / RATE)


def test_text_heard_in_the_padding_is_dropped(model):
    model.say(0, " real", 4.4, 6, " invented", 9)
    assert texts(model.transcribe(read())) == [" real"]


def test_sequential_decoding_keeps_such_text_but_not_its_times(model):
    model.say(0, " real", 6, 6, " invented", 9)
    [segment] = model.transcribe(read(), vad=False)
    assert (segment.text, segment.end) == (" real invented", 4.52)


def test_sequential_windows_start_at_the_last_timestamp_and_see_the_text_before(model):
    model.say(0, " one", 20, 20, " unfinished")
    segments = list(model.transcribe(silence(50), vad=False))
    assert [(s.seek, s.start, s.end) for s in segments] == [
        (0, 0, 20),
        (2000, 20, 40),
        (4000, 40, 50),
    ]
    assert model.prompts[2][:-3] == [model.tokenizer.sot_prev, *model.tokens(0, " one", 20) * 2]


@BOTH_MODES
def test_the_initial_prompt_is_in_force_for_the_whole_recording(model, vad):
    model.say(0, " " + "".join(map(chr, range(48, 58))) + " the quick brown fox", 30)
    list(model.transcribe(speech(300), initial_prompt="Zyx", vad=vad))
    expected = [model.tokenizer.sot_prev, *model.tokens(" Zyx")]
    assert len(model.prompts) >= 10
    assert all(prompt[:5] == expected and len(prompt) <= 227 for prompt in model.prompts)


@BOTH_MODES
def test_characters_split_across_segments_stay_whole(model, vad):
    text = model.tokens("日本🎉語")
    tokens = [model.time(0), *text[:4], *model.tokens(1, 1), *text[4:8], *model.tokens(2, 2)]
    tokens += [*text[8:], model.time(4)]
    model.script = lambda call: model.follow(tokens, call)
    assert texts(model.transcribe(read(), vad=vad)) == ["日", "本", "🎉語"]


def test_the_token_limit_may_fall_inside_a_character(model):
    text = "".join(chr(0x4E00 + 37 * at) for at in range(200))
    text = "".join(c for c in text if not set(model.tokens(c)) & set(model.tokenizer.suppressed))
    model.say(0, text)
    [segment] = model.transcribe(read())
    assert segment.text == text[: 223 // 3] + "\ufffd"


@BOTH_MODES
@pytest.mark.parametrize("seconds", [3.3, 29.99, 30.0, 30.01])
def test_times_stop_at_the_end_of_the_audio(model, vad, seconds):
    model.say(0, " a", 3, 3, " b", 30)
    transcription = model.transcribe(speech(seconds), vad=vad)
    segments = list(transcription)
    assert len(segments) >= 2
    assert_well_formed(segments, seconds)
    assert transcription.duration == transcription.position == seconds


@BOTH_MODES
@pytest.mark.parametrize("length", [0, 1, 199])
def test_a_few_samples_do_not_crash(model, vad, length):
    model.say(0, " a", 3)
    transcription = model.transcribe(read()[RATE:][:length], vad=vad)
    assert_well_formed(list(transcription), length / RATE)
    assert transcription.duration == length / RATE


@pytest.mark.parametrize("backend", [None, RunsAhead], ids=["plain", "ahead"])
@pytest.mark.parametrize("beam_size", [1, 3])
@pytest.mark.parametrize(("step", "token"), [(0, 7), (2, 7), (1, -1), (3, 1)])
def test_one_nan_among_the_logits_is_an_error(random_folder, backend, beam_size, step, token):
    model = Scripted(random_folder, backend and backend())
    tokens = model.tokens(0, " fine", 4)

    def script(call):
        logits = 40.0 * (np.arange(model.tokenizer.size) == model.follow(tokens, call))
        logits[token] = np.nan if len(call.tokens) == step else 0
        return logits

    model.script = script
    with pytest.raises(runner.BackendError, match="not finite"):
        list(model.transcribe(read(), beam_size=beam_size))


@BOTH_MODES
def test_resuming_after_any_window_gives_the_same_rest(model, vad):
    babble(model, spread=8)
    audio = np.r_[speech(40), silence(65), speech(9) / 50]
    steps = list(model.updates(audio, vad=vad))
    assert sum(bool(segments) for segments, _ in steps) >= 3
    for done, (_, resume) in enumerate(steps, 1):
        saved = json.loads(json.dumps(resume))
        assert list(model.updates(audio, saved, vad=vad)) == steps[done:]


@pytest.mark.parametrize(
    "change",
    [
        {"position": -1},
        {"position": 1.5},
        {"heard": ["elvish"]},
        {"spoken": {"en": [0, 0]}},
        {"skipped": [1]},
        {"context": [None]},
        {"extra": 1},
    ],
)
def test_damaged_progress_is_refused(model, change):
    model.say(0, " a", 4)
    [(_, resume)] = model.updates(read())
    with pytest.raises(runner.InputError, match="damaged"):
        next(model.updates(read(), resume | change))


def test_live_phrases_come_within_a_second_of_their_end(model):
    model.say(0, " a", 30)
    audio = np.r_[read(), silence(2), read(), silence(3), speech(40)]
    pipe = Pipe(audio)
    heard = [pipe.seconds for _ in model.transcribe(pipe, raw_rate=RATE, live=True)]
    ends = np.array([4.3, 10.8])  # of the first two phrases
    assert np.all((ends < heard[:2]) & (heard[:2] < ends + 1))
    assert np.diff(heard[2:]).max() <= 15.1


def test_a_phrase_with_no_pause_is_bounded(model):
    model.say(0, " a", 30)
    segments = list(model.transcribe(np.resize(read()[30_000:60_000], 40 * RATE), live=True))
    assert [segment.end - segment.start <= 15 for segment in segments] == [True] * 3


@BOTH_MODES
def test_memory_is_flat_and_segments_precede_the_end_of_a_stream(model, monkeypatch, vad):
    loudness = SimpleNamespace(
        padded=np.abs, features=np.abs, score=lambda x: x.max(axis=-1).ravel() * 9
    )
    monkeypatch.setattr(vad_module, "Silero", lambda: loudness)
    model.say(0, " a", 30)
    block, peaks = speech(10), []
    for blocks in (12, 48):
        pipe = Pipe(block, blocks, most=1 << 16)
        tracemalloc.start()
        segments = model.transcribe(pipe, raw_rate=RATE, vad=vad, batch_size=1 + vad)
        read_by = [pipe.seconds for _ in segments]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert read_by[0] <= 80
    assert peaks[1] < 1.15 * peaks[0]


def test_only_a_recording_that_can_be_read_twice_is_floored_by_later_sound(model):
    floors, tokens = [], model.tokens(0, " a", 30)
    model.script = lambda call: floors.append(call.mel.min()) or model.follow(tokens, call)
    audio, firsts = np.r_[read() / 100, silence(40), read()], []
    for source in (audio, Pipe(audio)):
        floors.clear()
        rate = RATE if isinstance(source, Pipe) else None
        list(model.transcribe(source, vad=False, raw_rate=rate))
        firsts.append(floors[0])
    assert firsts[0] - firsts[1] > 0.8  # 40 dB is 1.0


def test_a_window_joins_the_batch_as_soon_as_another_leaves(model):
    short, long = model.tokens(0, " a", 30), model.tokens(0, " the quick brown fox jumps", 30)
    lengths = {}
    model.script = lambda call: model.follow(
        lengths.setdefault(call.mel.tobytes(), short if lengths else long), call
    )
    segments = list(model.transcribe(speech(110), batch_size=2))
    assert texts(segments) == [" the quick brown fox jumps", " a", " a", " a"]
    assert (len(model.batches), max(model.batches)) == (len(long) + 1, 2)


def test_recordings_with_different_options_share_a_batch_and_each_gets_its_own_result(model):
    babble(model, spread=3)
    requests = [
        (speech(35), {"initial_prompt": "Zyx", "seed": 3}),
        (speech(7) / 2, {"language": "de", "beam_size": 3, "fallback": False}),
        (speech(40) / 3, {"vad": False}),
    ]
    alone = [list(model.transcribe(audio, **options)) for audio, options in requests]
    scheduler, model.batches = Scheduler(model.model, windows=4, rows=6), []
    running = [scheduler.add(a, SpeechOptions(**{"language": "en"} | o)) for a, o in requests]
    while not all(each.done for each in running):
        scheduler.step()
    assert [[s for update in each.updates for s in update.segments] for each in running] == alone
    assert max(model.batches) == 6


def test_a_failed_step_ends_its_recordings_and_the_engine_goes_on(model):
    scheduler, options = Scheduler(model.model, windows=2, rows=2), SpeechOptions(language="en")
    for script, wanted in [(lambda call: 1 / 0, ZeroDivisionError), (None, type(None))]:
        model.say(0, " fine", 4)
        model.script = script or model.script
        transcriber = scheduler.add(read(), options)
        while not transcriber.done:
            scheduler.step()
        assert isinstance(transcriber.error, wanted)
    assert texts(transcriber.updates[0].segments) == [" fine"]


@pytest.fixture
def spare_cores(monkeypatch):
    return lambda spare: monkeypatch.setattr(WhisperModel, "reads_ahead", spare)


def test_reading_ahead_in_threads_changes_nothing_and_leaves_none_running(model, spare_cores):
    babble(model, spread=8)
    audio, before = np.r_[speech(40), silence(65), speech(400) / 5], threading.active_count()
    spare_cores(False)
    plain = list(model.updates(audio[: 150 * RATE]))
    spare_cores(True)
    assert list(model.updates(audio[: 150 * RATE])) == plain
    abandoned = model.transcribe(audio, batch_size=1)
    next(abandoned)
    assert threading.active_count() > before
    del abandoned
    assert threading.active_count() == before


def test_an_error_in_a_thread_that_reads_ahead_comes_in_its_turn(model, spare_cores, monkeypatch):
    def failing(*arguments, **keywords):
        yield from islice(vad_module.detect_speech(*arguments, **keywords), 1500)
        raise runner.InputError("unreadable")

    spare_cores(True)
    monkeypatch.setattr(reading, "detect_speech", failing)
    model.say(0, " a", 30)
    transcription = model.transcribe(speech(90))
    assert next(transcription).text == " a"
    with pytest.raises(runner.InputError, match="unreadable"):
        next(transcription)
