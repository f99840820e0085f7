"""Languages that change within a recording, on a scripted network."""

import json
from dataclasses import replace

import numpy as np
import pytest

from runner.models.whisper.languages import language_code
from runner.speech.language import Detection, language_runs
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.windows import Span
from runner.weights.whisper import open_whisper
from support.speech import RATE, read, silence

pytestmark = pytest.mark.filterwarnings("ignore:.*gave no text")
MARKS = {
    "en": 3000,
    "de": 5000,
    "ja": 7000,
}  # Hz: a faint tone tells the script a phrase's language
BINS = {"en": 55, "de": 68, "ja": 76}


def talk(*codes, pause=1.0):
    time = np.arange(len(read())) / RATE
    marked = (read() + np.float32(0.003 * np.sin(2 * np.pi * MARKS[code] * time)) for code in codes)
    return np.concatenate([np.r_[samples, silence(pause)] for samples in marked])


def listening(model, odds=1000):
    """Names the language that most of the audio in view is marked with, by these odds."""
    tokenizer = model.tokenizer

    def script(call):
        frames = np.flatnonzero(call.mel.any(axis=1)).max()
        if call.prompt != [tokenizer.sot]:
            words = " a b c d" * (frames // 100 + 1)
            return model.follow(model.tokens(0, _varied(words), min(frames / 100, 30)), call)
        first, stop = 2 * np.array(call.span or (0, frames))
        mel = call.mel[first : min(stop, frames)]
        quiet = {
            code: np.percentile(mel[:, at - 1 : at + 2].max(axis=1), 30)
            for code, at in BINS.items()
        }
        logits = np.zeros(tokenizer.size)
        logits[tokenizer.languages[max(quiet, key=quiet.get)]] = np.log(odds)
        return logits

    model.script = script


def _varied(words):
    """With no loop in it."""
    letters = np.random.default_rng(len(words)).choice(list("abcdefghij"), len(words) // 2)
    return "".join(f" {letter}" for letter in letters[:100])


def languages(segments):
    return [segment.language for segment in segments]


@pytest.mark.parametrize("live", [False, True])
def test_each_phrase_is_decoded_in_its_own_language(model, live):
    listening(model)
    transcription = model.transcribe(talk("en", "de", "en"), language=None, live=live)
    segments = list(transcription)
    assert (languages(segments), transcription.language) == (["en", "de", "en"], "en")
    assert [each.start for each in segments] == pytest.approx([0, 5.5, 11], abs=0.7)
    used = [prompt[1] for prompt in model.prompts if len(prompt) > 1]
    assert used == [model.tokenizer.languages[code] for code in ("en", "de", "en")]


def test_a_phrase_that_is_drawn_towards_its_neighbours_language_is_asked_about_alone():
    spans = [Span(at, at + 3) for at in range(0, 16, 4)]
    detections = [Detection({"de": de, "en": 1 - de}, 0.0) for de in (0.01, 0.99, 0.98, 0.56)]
    runs = language_runs(spans, detections, ("de",), "en")
    assert runs == [Span(0, 3), Span(4, 11), Span(12, 15)]


def test_the_first_windows_main_language_does_not_overrule_its_other(model):
    listening(model, odds=6)
    assert languages(model.transcribe(talk("en", "de", "de"), language=None)) == ["en", "de"]


def test_a_window_of_one_language_is_encoded_once(model):
    listening(model)
    assert languages(model.transcribe(talk("de", "de", "de"), language=None)) == ["de"]
    assert model.windows == 1


@pytest.mark.parametrize("pause", [1, 40], ids=["same window", "next window"])
def test_an_unsure_phrase_does_not_change_the_language(model, pause):
    listening(model, odds=6)
    segments = model.transcribe(
        np.r_[talk("en", pause=31), talk("en", "de", pause=pause)], language=None
    )
    assert set(languages(segments)) == {"en"}


@pytest.mark.parametrize(("asked", "allowed"), [("en,German", {"en", "de"}), ("de", {"de"})])
def test_a_list_limits_the_choice_and_one_language_forces_it(model, asked, allowed):
    listening(model)
    assert set(languages(model.transcribe(talk("en", "ja", "de"), language=asked))) == allowed


def test_neither_the_batch_nor_resuming_changes_a_language(model):
    listening(model, odds=10)  # so each window's depends on those before
    audio = talk("de", "en", "ja", pause=31)
    steps = list(model.updates(audio, language=None))
    assert [s.language for segments, _ in steps for s in segments] == ["de"] * 3
    assert list(model.updates(audio, language=None, batch_size=1)) == steps
    for done, (_, resume) in enumerate(steps, 1):
        saved = json.loads(json.dumps(resume))
        assert list(model.updates(audio, saved, language=None)) == steps[done:]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        *{"nb": "no", "nb-NO": "no", "jv": "jw", "fil": "tl", "iw": "he"}.items(),
        *{"Castilian": "es", "Flemish": "nl", "Valencian": "ca", "Haitian": "ht"}.items(),
        *{"Letzeburgesch": "lb", "Pushto": "ps", "Panjabi": "pa", "Sinhalese": "si"}.items(),
        *{"Moldavian": "ro", "Moldovan": "ro"}.items(),
    ],
)
def test_other_names_for_a_language_are_accepted(name, code):
    assert language_code(name) == code


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, ("de", "translate")),
        ({"language": "ja", "task": "transcribe"}, ("ja", "transcribe")),
        ({"language": "auto"}, ("auto", "translate")),
    ],
)
@pytest.mark.parametrize("language", ["german", "<|de|>"])
def test_a_fine_tunes_settings_are_the_defaults(model, random_folder, language, given, wanted):
    checkpoint = open_whisper(str(random_folder))
    tuned = replace(checkpoint, settings={"language": language, "task": "translate"})
    options = WhisperModel(tuned, model.model.backend).resolved(SpeechOptions(**given))
    assert (options.language, options.task) == wanted


@pytest.mark.parametrize("vad", [True, False])
def test_without_timestamps_the_model_writes_text_alone(model, vad):
    def script(call):
        logits = np.zeros(model.tokenizer.size)
        logits[model.follow(model.tokens(" a b c d e f g h i j"[1:]), call)] = 30
        logits[model.time(1)] = 40
        return logits

    model.script = script
    [segment] = model.transcribe(read(), timestamps=False, vad=vad)
    assert model.prompts[0][-1] == model.tokenizer.no_timestamps
    assert (segment.text, segment.end) == ("a b c d e f g h i j", pytest.approx(4.4, abs=0.3))
