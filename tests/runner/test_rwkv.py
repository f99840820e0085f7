import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import cache

import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.engine import base as engine
from runner.text.options import Keywords, TextOptions
from support.text import (
    chain_model,
    chain_weights,
    rwkv_of,
    tiny_model,
    tiny_weights,
    watch_reads,
)

PRESENT = [status.name for status in runner.list_backends() if status.available]
shared_model = cache(tiny_model)
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repeat_penalty": 1.3}


@pytest.fixture(params=[*PRESENT, "runs-ahead"])
def backend(request):
    return request.param


@pytest.fixture
def model(backend):
    return shared_model(backend)


def tokens(generation):
    return [token.id for token in generation]


def plain_logits(model, ids):
    network = model._model.network
    features, _ = network(np.array([ids]), network.new_state())
    return np.array(network.logits(features), np.float64)[0]


def test_greedy_tokens_are_the_best_of_one_pass_over_the_whole_text(model):
    written = tokens(model.generate("An empty prompt", temperature=0, max_tokens=12))
    logits = plain_logits(shared_model("cpu"), [*b"An empty prompt", *written])
    assert written == logits[-13:-1].argmax(axis=-1).tolist()


def test_one_seed_gives_one_text_on_every_backend_whatever_ran_before(model):
    options = {"max_tokens": 16, "seed": 3, **PENALTIES}
    expected = tokens(shared_model("cpu").generate("B", **options))
    model.generate("A", max_tokens=3).read()
    assert tokens(model.generate("B", **options)) == expected
    assert tokens(model.generate("B", **options | {"seed": 4})) != expected


def test_a_prompt_is_prefilled_in_bounded_chunks_with_the_same_result(backend, monkeypatch):
    model, prompt = shared_model(backend), "abcdefghij" * 3
    whole = tokens(model.generate(prompt, temperature=0, max_tokens=3))
    monkeypatch.setattr(model._model.network.backend, "prefill_chunk_size", 8)
    shapes = watch_reads(model, monkeypatch)
    assert tokens(model.generate(prompt, temperature=0, max_tokens=3)) == whole
    assert shapes == [(1, 8), (1, 8), (1, 8), (1, 5), (1, 1), (1, 1), (1, 1)]


def test_a_gpu_queues_the_next_step_before_it_reads_a_token(monkeypatch):
    model = chain_model(b"abc", backend="runs-ahead")
    shapes = watch_reads(model, monkeypatch)
    next(model.generate("a"))
    assert len(shapes) == 2


def test_a_steady_batch_neither_slices_nor_joins_its_state(model, monkeypatch):
    regroups, regroup = [], engine.Engine._regroup
    monkeypatch.setattr(engine.Engine, "_regroup", lambda *a: regroups.append(1) or regroup(*a))
    list(model.batch(model.generate(prompt, max_tokens=6) for prompt in "abc"))
    assert len(regroups) == 1


def test_each_row_of_a_batch_equals_its_prompt_run_alone(model, monkeypatch):
    monkeypatch.setattr(model._model.network.backend, "prefill_chunk_size", 8)
    stop = chr(next(t for t in tokens(model.generate("x", max_tokens=9))[1:] if t < 128))
    requests = [
        ("a long prompt, of several pieces", {"max_tokens": 9, **PENALTIES}),
        ("x", {"max_tokens": 9, "stop": stop}),
        ("", {"max_tokens": 14, "temperature": 0, "presence_penalty": 3}),
        ("none", {"max_tokens": 0}),
        ("one", {"max_tokens": 1}),
        ("top", {"max_tokens": 5, "top_k": 3, "seed": 8}),
        ("last", {"max_tokens": 7, "frequency_penalty": 2, "penalty_decay": 0.9}),
    ]

    def result(generation):
        return generation.read(), generation.tokens, generation.finish_reason

    alone = [result(model.generate(prompt, **options)) for prompt, options in requests]
    shapes = watch_reads(model, monkeypatch)
    together = model.batch((model.generate(prompt, **options) for prompt, options in requests), 3)
    assert [result(generation) for generation in together] == alone
    assert max(batch for batch, _ in shapes) == 3


def test_a_finished_rows_place_is_refilled_while_the_others_go_on(monkeypatch):
    model = shared_model("cpu")
    shapes = watch_reads(model, monkeypatch)
    list(model.batch((model.generate("a", max_tokens=count) for count in (6, 2, 2, 2)), 2))
    assert shapes == [(2, 1)] * 6


def test_a_long_prompt_does_not_hold_up_a_short_one(monkeypatch):
    model = shared_model("cpu")
    monkeypatch.setattr(model._model.network.backend, "prefill_chunk_size", 4)
    short, long = model._model.completion("ab", max_tokens=2), model._model.completion("a" * 400)
    running = model._model.engine(2)
    running.submit(long)
    running.submit(short)
    for _ in range(3):
        running.step()
    assert (short.finish_reason, long.tokens) == ("length", [])


def test_a_character_split_across_tokens_is_streamed_whole(backend):
    model = chain_model(">한글🦆".encode(), backend=backend)
    pieces = [token.text for token in model.generate(">", max_tokens=10)]
    assert pieces == ["", "", "한", "", "", "글", "", "", "", "🦆"]
    cut = model.generate(">", max_tokens=8)
    assert cut.read() == model.decode(cut.tokens) == "한글\ufffd"


def test_a_stop_string_across_tokens_ends_the_run_and_is_never_shown(backend):
    model = chain_model(b">abENDc", backend=backend)
    generation = model.generate(">", stop=["END", "other"])
    assert [token.text for token in generation] == ["a", "b", "", "", ""]
    assert generation.finish_reason == "stop"
    assert model.generate(">", stop="END", max_tokens=4).read() == "abEN"


def test_an_empty_prompt_works_with_and_without_a_stop():
    model = chain_model(b"\nabcd")
    assert model.generate("", max_tokens=4).read() == "abcd"
    assert model.generate("", stop="c").read() == "ab"
    assert model.generate("").prompt_tokens == 0


def test_world_ends_on_id_0_and_begins_an_empty_prompt_with_it(backend):
    model = chain_model([0, 33155, 2, 40213, 0], vocabulary=65536, backend=backend)
    generation = model.generate("", stop=" world!")  # its last text is held until the end
    assert (generation.read(), generation.finish_reason) == ("Hello\x01 world", "stop")
    assert generation.tokens == [33155, 2, 40213]
    assert tokens(model.generate("Hello", ignore_eos=True, max_tokens=4)) == [2, 40213, 0, 33155]


def test_no_byte_is_an_end_of_text():
    assert chain_model(b">a\0b").generate(">", max_tokens=3).read() == "a\0b"


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 4, **PENALTIES}])
def test_nan_logits_fail_their_own_row_and_are_never_a_token(backend, options):
    weights = chain_weights(b">a!", b"12345")
    weights["emb.weight"][ord("!"), 0] = np.nan
    model = rwkv_of(weights, backend, "nan")
    bad, good = model.batch(model.generate(prompt, max_tokens=4, **options) for prompt in ">1")
    with pytest.raises(runner.BackendError, match="not finite"):
        bad.read()
    assert (bad.text, bad.finish_reason, good.read()) == ("a!", "error", "2345")
    with pytest.raises(runner.BackendError, match="not finite"):
        model.score("a!a")


def test_a_model_loaded_in_one_thread_generates_in_others(model):
    expected = tokens(model.generate("hi", max_tokens=6, **PENALTIES))
    generation = model.generate("hi", max_tokens=6, **PENALTIES)
    first = next(generation).id
    with ThreadPoolExecutor(1) as pool:
        assert [first, *pool.submit(tokens, generation).result()] == expected


def test_the_score_is_the_sum_of_each_tokens_log_probability(model, monkeypatch):
    monkeypatch.setattr("runner.engine.base.MAX_REPORTED", 5)
    ids = list(b"An empty prompt")
    logits = plain_logits(shared_model("cpu"), ids[:-1])
    each = logits[range(14), ids[1:]] - np.log(np.exp(logits).sum(axis=-1))
    score = model.score("An empty prompt")
    assert (score.scored_tokens, score.log_likelihood) == (14, pytest.approx(each.sum(), abs=1e-3))
    assert score.perplexity == pytest.approx(np.exp(-each.mean()), rel=1e-4)
    start = model.generate("An empty", max_tokens=0)
    start.read()
    rest = model.score(" prompt", state=start.state)
    assert rest.log_likelihood == pytest.approx(each[-7:].sum(), abs=1e-3)


def test_a_long_prompt_takes_no_more_memory_than_a_short_one(monkeypatch):
    model, peaks = rwkv_of(tiny_weights(layers=1), "auto", "x"), []
    monkeypatch.setattr(model._model.network.backend, "prefill_chunk_size", 32)
    for length in (100, 1000):
        gc.collect()  # or an earlier test's model may be freed meanwhile
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        model.generate("a" * length, max_tokens=1).read()
        peaks.append(mx.get_peak_memory() - before)
    assert 0 < peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": True},
        {"repeat_penalty": 0},
        {"seed": "1"},
        {"stop": ""},
        {"stop": [1]},
        {"ignore_eos": "yes"},
        {"temprature": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_once_by_name(options):
    with pytest.raises(runner.UsageError, match=next(iter(options))):
        shared_model("cpu").generate("a", **options)


@pytest.mark.parametrize("ids", [[256], [-1], [1.0], ["a"]], ids=str)
def test_a_bad_token_id_is_refused(ids):
    with pytest.raises(runner.UsageError, match="token id"):
        shared_model("cpu").generate(ids)


def test_an_argument_of_the_wrong_kind_is_a_usage_error():
    model = shared_model("cpu")
    for mistake in (
        lambda: model.generate("a", state="a.state"),
        lambda: list(model.batch(["a", "b"])),
        lambda: model.chat({"role": "user", "content": "a"}),
        lambda: model.chat(["a"]),
    ):
        with pytest.raises(runner.UsageError):
            mistake()


def test_type_checkers_know_of_every_option():
    assert list(Keywords.__annotations__) == [each.name for each in fields(TextOptions)]


def test_logprobs_are_the_models_own_whatever_the_sampling(model, monkeypatch):
    monkeypatch.setattr("runner.engine.base.MAX_REPORTED", 2)
    options = {"max_tokens": 6, "temperature": 2, **PENALTIES}
    written = list(model.generate("Hello", logprobs=3, **options))
    ids = [*b"Hello", *(token.id for token in written)]
    assert ids[5:] == tokens(model.generate("Hello", **options))
    logits = plain_logits(shared_model("cpu"), ids[:-1])
    expected = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    scored = model.score(ids, logprobs=3)
    assert sum(token.logprob for token in scored.logprobs) == pytest.approx(scored.log_likelihood)
    for token, row in zip([*scored.logprobs, *written], [*expected, *expected[4:]], strict=True):
        assert [each.id for each in token.top_logprobs] == np.argsort(-row)[:3].tolist()
        for each in (token, *token.top_logprobs):
            assert each.logprob == pytest.approx(row[each.id], abs=1e-3)


def test_a_logit_bias_changes_only_its_own_row(model):
    plain = tokens(model.generate("a", max_tokens=3, temperature=0))
    biases = [{7: 100}, None, {plain[0]: -100}]
    runs = (model.generate("a", max_tokens=3, temperature=0, logit_bias=each) for each in biases)
    forced, same, banned = (run.tokens for run in model.batch(runs))
    assert (forced, same, plain[0] in banned) == ([7] * 3, plain, False)
    with pytest.raises(runner.UsageError, match="token id"):
        model.generate("a", logit_bias={256: 1})


def test_a_generation_is_a_context_manager_and_objects_say_what_they_are():
    model = chain_model(b">abc", backend="cpu")
    with model.generate(">") as generation:
        assert repr(next(generation)) == "Token(id=97, text='a')"
    assert repr(generation) == "<Generation, cancelled: 1 tokens, 'a'>"
    assert repr(generation.state) == "<RwkvState of chain after 2 tokens>"
    assert repr(model) == "<Rwkv chain on cpu, float32>"


def test_a_prompt_is_held_in_a_few_bytes_a_token():
    model, text = shared_model("cpu"), "word " * 200_000
    tracemalloc.start()
    model.generate(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * len(text)
