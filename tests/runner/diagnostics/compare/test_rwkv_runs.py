from dataclasses import replace

import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.backends.cpu import Cpu
from runner.diagnostics.compare.rwkv import Prompt, RwkvWorkload
from support.emulator import EmulatedCuda, emulates
from support.faults import altering, compared, nudged, only, plant, with_nan, writing
from support.random_weights import RWKV_VERSIONS
from support.text import RunsAhead, chain_weights, tiny_weights, write_model


def every_precision(name):
    return ",".join(f"{name}:{precision}" for precision in open_backend(name).precisions)


def verdict_on(workload, backends="cpu,faulty"):
    [verdict] = compared(workload, backends).verdicts
    return verdict


@pytest.mark.parametrize("version", RWKV_VERSIONS)
def test_sound_backends_pass_in_every_precision(version, backend_name, tmp_path):
    model = write_model(tmp_path / "model.safetensors", tiny_weights(version))
    result = compared(writing(model), f"cpu,{every_precision(backend_name)}")
    assert result.passed and not result.notes
    by_precision = {each.record.setup["precision"]: each for each in result.verdicts}
    exact, coarse = by_precision["float32"], by_precision["int4"]
    assert (exact.status, exact.tokens) == ("same", 6)  # so the tokens agree
    assert exact.logit_error < 1e-4 < by_precision["int8"].logit_error < coarse.logit_error


def test_the_tokens_and_logits_are_those_of_a_real_run(model):
    [passage] = only(compared(writing(model), "auto:float32").reference).sequences
    loaded = runner.load_rwkv(model, precision="float32")
    generation = loaded.generate("An empty prompt", max_tokens=6, temperature=0)
    generation.read()
    assert passage.tokens == generation.tokens
    assert [step["ids"][step["top"].argmax()] for step in passage.steps] == generation.tokens


def test_every_module_is_traced_in_both_stages(model, weights):
    sites = only(compared(writing(model), "auto").reference).modules
    layers = {name.removesuffix(".weight") for name in weights if name.endswith(".weight")}
    layers = {name.replace("blocks.0.ln0", "ln0") for name in layers if "ln_x" not in name}
    for stage in ("prefill", "decode"):
        assert layers <= {site.module for site in sites if site.stage == stage}
        assert (stage, "blocks.2.att", "wkv7") in sites


def test_backends_that_read_a_prompt_in_other_pieces_still_agree(model, monkeypatch):
    plant(monkeypatch, RunsAhead, prefill_chunk_size=8)
    assert verdict_on(writing(model, "An empty prompt, it is not")).status == "same"


def test_outputs_read_in_bulk_are_those_read_one_by_one(model, monkeypatch):
    plant(monkeypatch, RunsAhead)
    prompts = [Prompt(text, text, {"max_tokens": len(text)}) for text in ("one", "and two")]
    for verdict in compared(RwkvWorkload(str(model), prompts, batch_size=2)).verdicts:
        assert list(verdict.modules) == list(verdict.reference.modules)
        assert (max(verdict.modules.values()), verdict.rescaled) == (0, {})


@pytest.mark.parametrize(
    "module", ["blocks.1.att.value", "blocks.2.att.output", "blocks.0.att.key"]
)
def test_a_transposed_weight_is_placed(module, model, weights, backend_name, monkeypatch):
    base = type(open_backend(backend_name))
    plant(monkeypatch, base, pack=altering(weights[f"{module}.weight"], np.transpose, base))
    verdict = verdict_on(writing(model), "cpu,faulty:float32")
    assert (verdict.status, verdict.culprit) == ("different", ("prefill", module, "linear"))


def test_a_fault_in_quantised_kernels_is_placed_against_the_same_weights(
    model, weights, monkeypatch
):
    base = type(open_backend())
    plant(monkeypatch, base, pack=altering(weights["blocks.1.att.key.weight"], np.transpose, base))
    assert verdict_on(writing(model), "cpu:int4,faulty:int4").culprit.module == "blocks.1.att.key"


@pytest.mark.slow
@emulates
@pytest.mark.parametrize("module", [None, "blocks.1.ffn.key"])
def test_cudas_kernels_pass_in_the_emulator_unless_a_weight_is_scaled(
    module, model, weights, monkeypatch
):
    pack = altering(weights.get(f"{module}.weight"), lambda w: w * 0.9, EmulatedCuda)
    plant(monkeypatch, EmulatedCuda, pack=pack)
    verdict = verdict_on(writing(model), "cpu,faulty:float16")
    assert verdict.status == ("different" if module else "same")
    assert (verdict.culprit and verdict.culprit.module) == module


def test_even_int4s_tolerance_fails_a_backend_that_knows_nothing(monkeypatch):
    def pack_quantized(self, weight):
        return Cpu.pack_dense(self, np.zeros(weight.shape))

    plant(monkeypatch, pack_quantized=pack_quantized)
    assert verdict_on(writing("demo"), "cpu,faulty:int4").status == "different"


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_between_live_backends_a_small_fault_is_placed_and_does_not_spread(
    precision, model, weights, monkeypatch
):
    base, module = type(open_backend()), "blocks.2.att.output"
    plant(monkeypatch, base, pack=altering(weights[f"{module}.weight"], lambda w: w * 0.9, base))
    verdict = verdict_on(writing(model), f"cpu:{precision},faulty:{precision}")
    assert verdict.culprit == ("prefill", module, "linear")
    assert {site.module for site in verdict.modules if verdict.exceeds(site)} == {module}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("tolerance", [None, 10])
def test_no_tolerance_lets_a_matrix_of_zeros_pass(stored, tolerance, model, weights, monkeypatch):
    plant(monkeypatch, pack=altering(weights["blocks.2.att.output.weight"], np.zeros_like))
    against = compared(writing(model), "cpu").reference if stored else None
    backends = "faulty:int4" if stored else "cpu,faulty:int4"
    [verdict] = compared(writing(model), backends, against=against, tolerance=tolerance).verdicts
    assert (verdict.status, verdict.culprit.module) == ("different", "blocks.2.att.output")


def test_a_replaced_embedding_row_is_put_on_the_embedding(model, weights, tmp_path):
    table = weights["emb.weight"].copy()
    table[ord("y")] = table[0]
    broken = write_model(tmp_path / "broken.safetensors", weights | {"emb.weight": table})
    against = compared(writing(model), "cpu").reference
    [verdict] = compared(writing(broken), "auto:int8", against=against).verdicts
    assert verdict.culprit.module == "emb"


@pytest.mark.slow
def test_a_wide_margin_is_never_called_a_near_tie(model):
    splits = [
        split
        for text in ("It was", "The sea", "And then", "No")
        for split in verdict_on(
            writing("demo", text, max_tokens=24), "auto:float32,auto:int4"
        ).record.splits
    ]
    assert {split.near_tie for split in splits} == {True, False}
    assert all(split.explained and split.near_tie == (split.margin <= 0.2) for split in splits)


def test_a_fault_only_in_a_quantised_fusion_is_a_finding(model, monkeypatch):
    def compile_badly(self, graph):
        return lambda x, *state: graph(nudged(x, 0, 0.02), *state)

    plant(monkeypatch, compile=compile_badly)
    verdict = verdict_on(writing(model), "cpu,faulty:int4")
    assert (verdict.status, verdict.compiled_only) == ("different", True)


def test_an_ignored_stride_is_placed(model, weights, monkeypatch):
    def as_it_lies(self, weight):  # the low-rank matrices come as transposed views
        return Cpu.pack_dense(self, weight.ravel("K").reshape(weight.shape))

    plant(monkeypatch, pack_dense=as_it_lies)
    assert verdict_on(writing(model)).culprit.module == "blocks.0.att.w1"


def test_a_wrong_epsilon_is_placed_though_the_tokens_agree(model, weights, monkeypatch):
    def layer_norm(self, x, weight, bias, eps):
        wrong = np.array_equal(weight, weights["blocks.1.ln2.weight"])
        return Cpu.layer_norm(self, x, weight, bias, 1e-2 if wrong else eps)

    plant(monkeypatch, layer_norm=layer_norm)
    verdict = verdict_on(writing(model))
    assert (verdict.status, verdict.split) == ("different", None)
    assert verdict.culprit == ("prefill", "blocks.1.ln2", "layer_norm")


def test_a_fault_between_a_modules_two_token_shifts_is_not_put_on_them(tmp_path, monkeypatch):
    weights = tiny_weights("6")
    target = weights["blocks.1.att.time_maa_w2"][2].T
    plant(monkeypatch, pack=altering(target, np.negative))
    verdict = verdict_on(writing(write_model(tmp_path / "six.safetensors", weights)))
    assert verdict.culprit.module == "blocks.1.att.mix_up.2"


def test_an_error_only_in_one_token_decoding_is_placed(model, weights, monkeypatch):
    def wkv7(self, inputs, own, state):
        wrong = np.array_equal(own.k_k, weights["blocks.1.att.k_k"].ravel())
        return Cpu.wkv7(self, inputs, own, state * (0.9 if wrong and inputs.r.shape[1] == 1 else 1))

    plant(monkeypatch, wkv7=wkv7)
    verdict = verdict_on(writing(model))
    assert verdict.culprit == ("decode", "blocks.1.att", "wkv7")
    assert max(error for site, error in verdict.modules.items() if site.stage == "prefill") == 0


def test_an_error_only_in_batches_is_placed(model, monkeypatch):
    def token_shift(self, x, previous, mixes):
        return Cpu.token_shift(self, x, previous[::-1], mixes)

    plant(monkeypatch, token_shift=token_shift)
    prompts = [Prompt(text, text, {"max_tokens": len(text)}) for text in ("one", "and two")]
    assert compared(RwkvWorkload(str(model), prompts)).passed
    verdicts = compared(RwkvWorkload(str(model), prompts, batch_size=2)).verdicts
    assert [each.culprit for each in verdicts] == [("decode", "blocks.0.att", "token_shift")] * 2


def test_scoring_compares_every_position_of_the_text(model, weights, monkeypatch):
    plant(monkeypatch, pack=altering(weights["head.weight"], np.negative))
    verdict = verdict_on(replace(writing(model), score=True))
    assert (verdict.tokens, verdict.culprit) == (14, ("prefill", "head", "linear"))


def test_a_nan_is_placed_and_the_others_still_run(model, weights, backend_name, monkeypatch):
    plant(monkeypatch, pack=altering(weights["blocks.1.ffn.key.weight"], with_nan))
    broken, sound = compared(writing(model), f"cpu,faulty,{backend_name}:float32").verdicts
    assert (broken.status, broken.culprit.module) == ("failed", "blocks.1.ffn.key")
    assert "not finite" in broken.record.failure
    assert sound.status == "same"


def test_a_reference_that_raises_gives_way_and_its_failure_is_placed(model, monkeypatch):
    def wkv7(self, *_):
        raise RuntimeError("striding error")

    plant(monkeypatch, wkv7=wkv7)
    result = compared(writing(model), "faulty,cpu")
    [verdict] = result.verdicts
    assert (result.passed, only(result.reference).name) == (False, "cpu:float32")
    assert verdict.record.failure == "RuntimeError: striding error"
    assert verdict.culprit == ("prefill", "blocks.0.att", "wkv7")


def test_a_fault_only_in_the_compiled_path_is_a_finding(model, monkeypatch):
    def compile_badly(self, graph):
        return lambda x, *state: graph(nudged(x, 0, 0.1), *state)

    plant(monkeypatch, compile=compile_badly)
    verdict = verdict_on(writing(model))
    assert (verdict.status, verdict.compiled_only, verdict.culprit) == ("different", True, None)


@pytest.mark.parametrize("options", [{}, {"presence_penalty": 0.5}])
def test_a_near_tie_passes_with_the_references_margin(options, tmp_path, monkeypatch):
    weights = chain_weights(b"abcd")
    weights["head.weight"][ord("x")] = weights["head.weight"][ord("c")] * (1 - 1e-6)

    def linear(self, x, projection, *others):
        y = Cpu.linear(self, x, projection, *others)
        return nudged(y, ord("x"), 4e-4) if projection.matrix.outputs == 256 else y

    plant(monkeypatch, linear=linear)
    model = write_model(tmp_path / "chain.safetensors", weights)
    verdict = verdict_on(writing(model, "a", max_tokens=3, **options))
    split = verdict.split
    assert (verdict.status, verdict.passed) == ("near-tie", True)
    assert (split.index, split.expected_text, split.found_text) == (1, "c", "x")
    assert split.margin == pytest.approx(1.3e-4, rel=0.2)


@pytest.mark.parametrize("temperature", [0, 1])
def test_right_logits_and_a_wrong_choice_is_a_fault(temperature, model, monkeypatch):
    class Misread(np.ndarray):
        def argmax(self, *arguments, **keywords):
            return np.maximum(np.asarray(self).argmax(*arguments, **keywords) - 1, 0)

        def __sub__(self, greatest):  # as a draw begins
            return np.roll(np.asarray(self) - np.asarray(greatest), 1, axis=-1)

    plant(monkeypatch, for_sampling=lambda _, logits: np.array(logits).view(Misread))
    verdict = verdict_on(writing(model, temperature=temperature))
    assert (verdict.status, verdict.logit_error, verdict.split.index) == ("different", 0, 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_draw_that_rounding_tips_is_no_alarm(seed, model):
    workload = writing(model, max_tokens=24, temperature=1, repeat_penalty=1.2, seed=seed)
    assert verdict_on(workload, "auto:float32,auto:int4").status in ("near-tie", "rounding")


def test_stopping_at_the_end_of_text_is_a_compared_choice(tmp_path):
    weights = chain_weights([5, 6, 0], vocabulary=65536)
    model = write_model(tmp_path / "world.safetensors", weights)
    assert only(compared(writing(model, [5]), "auto").reference).sequences[0].tokens == [6, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["4-660k", "4-random", "5.1-730k", "5.2-730k", "6-1m", "7-834k", "7-reverse"]
)
def test_the_published_tiny_models_raise_no_alarm(name, rwkv_fixtures, backend_name):
    workload = writing(rwkv_fixtures / f"rwkv{name}.pth", "31415926535,", max_tokens=12)
    assert compared(workload, f"cpu,{every_precision(backend_name)}").passed
