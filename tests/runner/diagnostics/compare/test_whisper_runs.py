"""Faults are planted in the fastest backend, since Whisper's encoder is slow on `cpu`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import soundfile

import runner
from runner.backends import open_backend
from runner.diagnostics.compare.baseline import read_baseline
from runner.diagnostics.compare.whisper import WhisperWorkload
from runner.engine.beams import BeamSearch
from runner.models.whisper.network import Decoder
from runner.speech import mel as window
from runner.weights.whisper import open_whisper
from support import ROOT
from support.faults import altering, compared, in_this_process, only, plant, with_nan

HELLO = str(ROOT / "samples" / "hello.wav")
FAST = type(open_backend())


@pytest.fixture(scope="module")
def hello(whisper_tiny):
    return WhisperWorkload(whisper_tiny, {"clip": HELLO})


@pytest.fixture(scope="module")
def reference(hello):
    with pytest.MonkeyPatch.context() as patch:
        in_this_process(patch)
        return compared(hello, "auto:float32").reference


@pytest.fixture
def planted(hello, reference, monkeypatch):
    def run(**methods):
        plant(monkeypatch, FAST, **methods)
        [verdict] = compared(hello, "faulty:float32", against=reference).verdicts
        return verdict

    return run


def altering_weight(hello, name, change):
    target = open_whisper(hello.model).tensors[f"{name}.weight"]
    return altering(target, change, FAST)


def test_the_reference_is_a_real_transcription(hello, reference):
    language, text = only(reference).sequences
    whisper = runner.load_whisper(hello.model, precision="float32")
    tokenizer = whisper._model.tokenizer
    assert language.tokens == [tokenizer.languages["en"]]
    spoken = tokenizer.decode([token for token in text.tokens if token < tokenizer.eot])
    assert spoken == "".join(segment.text for segment in whisper.transcribe(HELLO))
    assert text.tokens[-1] == tokenizer.eot


@pytest.mark.slow
def test_quantised_runs_pass_against_float32(hello, reference):
    eight, four = compared(hello, "auto:int8,auto:int4", against=reference).verdicts
    assert eight.passed and four.passed
    assert 0 < eight.kl_mean < four.kl_mean < 0.5


@pytest.mark.parametrize("module", ["encoder.blocks.2.attn.out", "decoder.blocks.1.cross_attn.key"])
@pytest.mark.slow
def test_a_transposed_weight_is_placed(module, hello, planted):
    verdict = planted(pack=altering_weight(hello, module, np.transpose))
    assert (verdict.status, verdict.culprit) == ("different", ("prefill", module, "linear"))


@pytest.mark.slow
def test_an_ignored_convolution_stride_is_placed(planted):
    def conv1d(self, x, projection, stride, residual=None):
        x = x[:, : x.shape[1] // stride]
        return FAST.conv1d(self, x, projection, 1, residual)

    verdict = planted(conv1d=conv1d, compile=lambda _, graph: graph)
    assert verdict.culprit == ("prefill", "encoder.conv2", "conv1d")


@pytest.mark.slow
def test_a_nan_in_whisper_is_traced_to_its_module(hello, planted):
    verdict = planted(pack=altering_weight(hello, "decoder.blocks.2.mlp2", with_nan))
    assert (verdict.status, verdict.culprit.module) == ("failed", "decoder.blocks.2.mlp2")


@pytest.mark.slow
def test_an_error_only_in_one_token_decoding_is_placed(planted):
    def cached_attention(self, queries, keys, *others):
        return FAST.cached_attention(self, keys if keys.shape[1] == 1 else queries, keys, *others)

    verdict = planted(cached_attention=cached_attention)
    assert verdict.culprit == ("decode", "decoder.blocks.0.attn", "cached_attention")


def test_a_change_to_the_spectrogram_is_placed_before_the_network(planted, monkeypatch):
    real = window.encoder_input
    monkeypatch.setattr(window, "encoder_input", lambda *given: real(*given) * np.float32(1.01))
    assert planted().culprit.module == "mel"


@pytest.mark.slow
def test_word_times_that_move_and_a_text_that_changes_are_findings(hello, monkeypatch):
    timed = replace(hello, options={"word_timestamps": True, "language": "en"})
    baseline = compared(timed, "auto:float32").reference
    [verdict] = compared(timed, "auto:float32", against=baseline).verdicts
    assert verdict.status == "same" and len(only(baseline).word_times) == 22
    verdict.record.word_times[:] = [time + 0.04 for time in verdict.record.word_times]
    assert (verdict.status, verdict.word_shift) == ("different", pytest.approx(0.04))
    verdict.record.text += " More."
    assert (verdict.status, verdict.text_unexplained) == ("different", True)


@pytest.mark.slow
def test_a_beam_search_that_goes_wrong_is_no_near_tie(hello, monkeypatch):
    searching = replace(hello, options={"beam_size": 2, "language": "en"})
    baseline = compared(searching, "auto:float32").reference
    monkeypatch.setattr(BeamSearch, "best", lambda self: self._candidates()[-1])
    [verdict] = compared(searching, "auto:float32", against=baseline).verdicts
    assert (verdict.status, verdict.logit_error, verdict.split.explained) == ("different", 0, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"vad": False, "language": "en"}, {"beam_size": 2, "word_timestamps": True}]
)
def test_a_long_recording_is_followed_window_by_window(options, whisper_tiny, tmp_path):
    samples, rate = soundfile.read(HELLO)
    soundfile.write(tmp_path / "long.wav", np.tile(np.pad(samples, (0, rate)), 6), rate)
    workload = WhisperWorkload(whisper_tiny, {"clip": str(tmp_path / "long.wav")}, options)
    result = compared(workload, "auto:float32,auto:int8")
    windows = [passage for passage in only(result.reference).sequences if len(passage.tokens) > 1]
    assert len(windows) >= 2 and result.passed
    assert result.verdicts[0].kl_mean < 0.02  # so it heard the same windows after the same text


def paused_recording(path):
    """Three windows: the sample, the sample three times over, and its first words."""
    samples, rate = soundfile.read(HELLO, dtype="int16")
    pause = np.zeros(31 * rate, np.int16)
    soundfile.write(path, np.r_[samples, pause, np.tile(samples, 3), pause, samples[:22000]], rate)
    return str(path)


def test_a_backend_that_encodes_several_windows_at_once_raises_no_alarm(
    random_folder, tmp_path, monkeypatch
):
    def __init__(self, *arguments):
        FAST.__init__(self, *arguments)
        self.encoder_batch_size = 3

    plant(monkeypatch, FAST, __init__=__init__)
    recordings = {"clip": paused_recording(tmp_path / "paused.wav")}
    workload = WhisperWorkload(str(random_folder), recordings, {"fallback": False})
    result = compared(workload, f"{FAST.name}:float32,faulty:float32")
    assert (result.passed, result.notes) == (True, [])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("whisper-version-1.json", {}),
        pytest.param("whisper-version-1-no-vad.json", {"vad": False}, marks=pytest.mark.slow),
        pytest.param("whisper-version-2.json", {}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_stored_baseline_of_several_windows_passes_whole(name, options, whisper_tiny, tmp_path):
    if whisper_tiny != "tiny":
        pytest.skip("the baselines are of the published weights")
    baseline = read_baseline(str(ROOT / "tests" / "data" / "baselines" / name))
    workload = WhisperWorkload("tiny", {"clip": paused_recording(tmp_path / "paused.wav")}, options)
    result = compared(workload, "auto:float32", against=baseline)
    [verdict] = result.verdicts
    assert (verdict.status, result.notes) == ("same", [])
    assert verdict.tokens == sum(len(each.tokens) for each in only(baseline).sequences)
    assert verdict.modules.keys() == only(baseline).modules.keys()


@pytest.mark.parametrize(("error", "status"), [(3e-4, "same"), (3e-3, "different")])
def test_an_error_in_naming_the_language_is_pooled_with_the_other_steps(
    error, status, random_folder, monkeypatch
):
    def step(self, rows, shared, step=Decoder.step):
        logits, shared = step(self, rows, shared)
        at_start = type(self.backend).__name__ == "Faulty" and not rows[1].any()
        return logits * np.float32(1 + error * at_start), shared

    monkeypatch.setattr(Decoder, "step", step)
    plant(monkeypatch, compile=lambda _, function: partial(function))
    workload = WhisperWorkload(str(random_folder), {"clip": HELLO}, {"fallback": False})
    [verdict] = compared(workload).verdicts
    assert (verdict.status, verdict.record.traced_error) == (status, 0)


def test_silence_passes_with_a_note_that_nothing_ran(whisper_tiny, tmp_path):
    soundfile.write(tmp_path / "zeros.wav", np.zeros(16000), 16000)
    result = compared(
        WhisperWorkload(whisper_tiny, {"clip": str(tmp_path / "zeros.wav")}), "auto,auto"
    )
    assert result.passed and "never ran" in result.notes[0]


@pytest.mark.slow
def test_every_backend_and_precision_passes_against_cpu(hello, backend_name):
    listed = [f"{backend_name}:{precision}" for precision in open_backend(backend_name).precisions]
    assert compared(hello, ",".join(["cpu:float32", *listed])).passed
