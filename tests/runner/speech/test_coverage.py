"""The default mode accounts for the audio. The network is a script, which misbehaves on purpose."""

import json

import numpy as np
import pytest

import runner
from runner.speech.model import WhisperModel
from support.speech import RATE, assert_well_formed, melody, read, silence

LINE = " a b c d e f g h i j k l m"  # about as many words as the sample has
OTHER = " n o p q r s t u v w x y z"


def phrases(count, pause=1.0, samples=None):
    """The sample, which is 4.5 s long, or that many samples of it, several times."""
    return np.concatenate([np.r_[read()[:samples], silence(pause)]] * count)


def seconds(call):
    """Of audio in the window."""
    return np.flatnonzero(call.mel.any(axis=1)).max() / 100


def answering(model, answer):
    """Decode each window as the parts that `answer(call)` gives."""
    model.script = lambda call: model.follow(model.tokens(*answer(call)), call)


def texts(segments):
    return [segment.text for segment in segments]


def test_text_that_covers_its_window_costs_no_second_pass(model):
    model.say(0, LINE, 4.5, 5.5, OTHER, 10)
    assert (texts(model.transcribe(phrases(2))), model.windows) == ([LINE, OTHER], 1)


@pytest.mark.parametrize("missed", [0, 1, 2])
def test_a_phrase_that_the_model_passed_over_is_decoded_again_alone(model, missed):
    lines = [[5.5 * at, f"{LINE} {at}", 5.5 * at + 4.4] for at in range(3) if at != missed]
    lines[0][0] = min(lines[0][0], 1)  # the rules want a first timestamp by then
    whole = [part for line in lines for part in line]
    answering(model, lambda call: whole if seconds(call) > 12 else (0, OTHER, 4.4))
    segments = list(model.transcribe(phrases(3)))
    assert texts(segments).count(OTHER) >= 1
    covering = next(each for each in segments if each.start < 5.5 * missed + 2 < each.end)
    assert covering.text == OTHER
    assert_well_formed(segments, 16.6)


@pytest.mark.filterwarnings("ignore:.*gave no text")
def test_words_that_were_only_timed_late_are_not_written_twice(model):
    late = 0, OTHER, 4.4, 9.6, LINE, 11.2, 11.2, OTHER, 15.4
    answering(model, lambda call: late if seconds(call) > 12 else (0, LINE.upper(), 4.4))
    assert texts(model.transcribe(phrases(3))) == [OTHER, LINE, OTHER]
    assert model.windows > 1


def test_a_phrase_that_the_model_only_ever_writes_once_still_comes_each_time(model):
    model.say(0, LINE, 4.4)
    assert texts(model.transcribe(phrases(5))) == [LINE] * 5


def greetings(count):
    """The sample's first three words, every 2.5 s."""
    return phrases(count, samples=int(1.5 * RATE))


def test_a_short_phrase_that_the_model_stops_after_still_comes_each_time(model):
    model.say(0, " a b c d e", 1.4)
    assert texts(model.transcribe(greetings(6))) == [" a b c d e"] * 6


@pytest.mark.parametrize("end", [3.6, 4.0])
def test_a_short_phrase_said_twice_is_not_merged_into_one(model, end):
    answering(model, lambda call: (0, " a b c d e", end if seconds(call) > 3 else 1.4))
    assert texts(model.transcribe(greetings(2))) == [" a b c d e"] * 2


def test_speech_after_an_early_end_is_decoded_with_the_same_prompt(model):
    answering(model, lambda call: (0, LINE, 4.4) if seconds(call) > 7 else (0, OTHER, 4.4))
    assert texts(model.transcribe(phrases(2), initial_prompt="Zyx")) == [LINE, OTHER]
    assert model.prompts[-1] == model.prompts[0]


@pytest.mark.parametrize(
    "first_pass",
    [
        (0, LINE, 21),
        (0, LINE * 9),
        [part for at in range(4) for part in (5.5 * at, LINE, 5.5 * at + 4.4)],
    ],
    ids=["merged", "looped", "repeated"],
)
def test_a_phrase_said_four_times_comes_four_times(model, first_pass):
    answering(model, lambda call: first_pass if seconds(call) > 7 else (0, LINE, 4.4))
    segments = list(model.transcribe(phrases(4)))
    assert texts(segments) == [LINE] * 4
    assert [each.start for each in segments] == pytest.approx([0, 5.5, 11, 16.6], abs=0.6)


def test_a_loop_over_other_speech_gives_way_to_that_speech(model):
    lines = iter([LINE, OTHER])
    said = {}

    def answer(call):
        if seconds(call) > 7:
            return 0, LINE, 4.4, 5.5, LINE, 10
        return 0, said.get(key := call.mel.tobytes()) or said.setdefault(key, next(lines)), 4.4

    answering(model, answer)
    assert texts(model.transcribe(np.r_[phrases(1), read() / 2])) == [LINE, OTHER]


def test_a_retry_that_finds_nothing_leaves_the_text_that_there_was(model):
    answering(model, lambda call: (0, LINE, 10) if seconds(call) > 7 else (0,))
    assert texts(model.transcribe(phrases(2))) == [LINE]
    assert model.windows > 1


def test_a_draw_that_passes_for_silence_does_not_replace_the_text(model, monkeypatch):
    from runner.speech import decoding

    async def attempt(context, audio, prompt, speech_until, attempt=0):
        tokens = tuple(model.tokens(0, LINE, 4))
        logprob, ratio = (-2.0, 1.0) if attempt else (-0.3, 3.0)
        return decoding.DecodingResult(tokens, True, False, attempt / 5, logprob, ratio, 0.9)

    monkeypatch.setattr(decoding, "decode", attempt)
    [segment] = model.transcribe(read(), vad=False)
    assert (segment.text, segment.temperature) == (LINE, 0)


def improbable(model, tokens, start):
    """Follows the tokens, but from `start` on as one of several nearly equal choices."""

    def script(call):
        logits = np.zeros(model.tokenizer.size)
        token = model.follow(tokens, call)
        logits[token] = 40
        if len(call.tokens) >= start and token < model.tokenizer.eot:
            logits[model.tokens("ABCDEFGH")] = 39.9
        return logits

    model.script = script


def test_improbable_text_over_silence_is_dropped(model):
    real = model.tokens(0, LINE * 2, 4.2)
    improbable(model, real + model.tokens(5, " bye", 5.2), start=len(real))
    assert texts(model.transcribe(np.r_[read(), silence(9)], fallback=False)) == [LINE * 2]


def test_sound_that_the_detector_rejects_gives_the_text_that_the_model_is_sure_of(model):
    model.say(0, " la di da", 8)
    assert texts(model.transcribe(melody(9))) == [" la di da"]


def test_music_gives_no_text_but_a_warning_and_a_skipped_stretch(model, cli, tmp_path, monkeypatch):
    import soundfile

    improbable(model, model.tokens(0, " la di da", 8), start=0)
    monkeypatch.setattr(WhisperModel, "load", lambda **_: model.model)
    soundfile.write(tmp_path / "tune.wav", melody(9), RATE)
    code, out, err = cli("whisper", tmp_path / "tune.wav", "-l", "en", "-f", "json")
    assert (code, json.loads(out)["text"]) == (0, "")
    assert json.loads(out)["skipped"] == [
        {"start": pytest.approx(1, abs=1), "end": 9, "reason": "no speech"}
    ]
    assert "tune.wav gave no text" in err


def test_a_stock_phrase_over_music_is_dropped_however_sure(model, monkeypatch):
    from runner.speech import evidence

    model.say(0, " thanks for watching", 8)
    monkeypatch.setattr(evidence, "fmean", lambda _: -0.5)  # about as likely over silence
    with pytest.warns(runner.RunnerWarning, match="gave no text"):
        assert list(model.transcribe(melody(9))) == []


def test_speech_that_gives_no_text_is_reported_with_its_place(model):
    answering(model, lambda call: (0, LINE, 4.4) if seconds(call) > 7 else (0,))
    with pytest.warns(
        runner.RunnerWarning, match=r"4 s of the sound .* from 5\.\d to 9\.\d s \(unclear"
    ):
        assert texts(model.transcribe(phrases(2))) == [LINE]


def prompted(model, call):
    return call.prompt[0] == model.tokenizer.sot_prev


def test_a_prompt_cannot_hide_the_speech(model):
    answering(model, lambda call: (0,) if prompted(model, call) else (0, LINE, 4.4))
    assert texts(model.transcribe(read(), initial_prompt=LINE)) == [LINE]


@pytest.mark.parametrize(("said", "wanted"), [(OTHER, OTHER), (LINE[:-1] + "z", LINE)])
def test_text_from_the_prompt_stays_only_if_it_is_heard_without_it(model, said, wanted):
    answering(model, lambda call: (0, LINE if prompted(model, call) else said, 4.4))
    assert texts(model.transcribe(read(), initial_prompt=f"As I say,{LINE}.")) == [wanted]


@pytest.mark.parametrize("options", [{"initial_prompt": "Zyx"}, {"timestamps": False}])
def test_text_with_too_few_timestamps_is_split_at_its_sentences(model, options):
    text = f"So{LINE}.{OTHER}.{LINE} z."
    model.say(*((0, text, 15.5) if "initial_prompt" in options else [text]))
    segments = list(model.transcribe(phrases(3), **options))
    assert texts(segments) == [f"So{LINE}.", f"{OTHER}.", f"{LINE} z."]


def test_the_end_of_a_long_prompt_is_kept_with_a_warning(model):
    model.say(0, LINE, 4.4)
    with pytest.warns(runner.RunnerWarning, match="301 tokens long; keeping its last 223"):
        list(model.transcribe(read(), initial_prompt="x" * 297 + "end"))
    assert model.prompts[0][1:-3] == model.tokens("x" * 220 + "end")


@pytest.mark.filterwarnings("ignore:.*gave no text")
def test_a_model_that_only_loops_costs_a_bounded_number_of_passes(model):
    model.say(0, " ab" * 60)
    assert_well_formed(list(model.transcribe(phrases(5), word_timestamps=True)), 28)
    assert model.windows <= 16


def test_words_are_on_one_side_of_a_silence_and_have_a_length(model):
    model.say(0, LINE + OTHER, 10)
    audio = np.r_[read(), silence(1.3), read()]
    [segment] = model.transcribe(audio, word_timestamps=True)
    assert_well_formed([segment], len(audio) / RATE)
    assert all(word.end < 4.8 or word.start > 5.3 for word in segment.words)
