import random

import numpy as np
import pytest

import runner
from runner.engine.prefix import ORIGIN_BYTES, CachingEngine, PrefixCache
from support.text import rwkv_of, script, tiny_model, tiny_weights, watch_reads

DOCUMENT = "It was a long document, and everyone read it. " * 3
each_backend = pytest.mark.parametrize("backend", ["auto", "runs-ahead"])


def count(shapes):
    """Tokens through the network since the last count."""
    total = sum(rows * length for rows, length in shapes)
    shapes.clear()
    return total


def test_the_cache_finds_the_longest_beginning_and_keeps_to_its_bound():
    draw, cache, state = random.Random(0), PrefixCache(0.02), (np.zeros(250, np.float32),)
    for _ in range(500):
        tokens = np.array(draw.choices([0, 1, 256], k=draw.randint(1, 6)), np.int32)
        key = draw.choice([b"a", b"b"]) * ORIGIN_BYTES + tokens.tobytes()
        lengths = [(len(k) - ORIGIN_BYTES) // 4 for k in cache._states if key.startswith(k)]
        assert cache.longest(key)[0] == max(lengths, default=0)
        cache.put(key, state)
        assert key in cache._states and 1000 * len(cache._states) < cache.nbytes <= cache.limit


@each_backend
@pytest.mark.parametrize("size", [1, 3, 8])
def test_a_batchs_shared_beginning_is_read_once_with_the_same_answers(backend, size, monkeypatch):
    model = tiny_model(backend)
    prompts = [DOCUMENT + ending for ending in ("Who?", "And?", "?", "Who?", "Where, and when?")]
    alone = [model.generate(prompt, max_tokens=4) for prompt in prompts]
    assert all(generation.read() for generation in alone)
    shapes = watch_reads(model, monkeypatch)
    together = list(model.batch((model.generate(p, max_tokens=4) for p in prompts), size))
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    reads = 2 if size == 1 else 1  # one at a time, the second prompt shows what is shared
    assert count(shapes) < (reads + 0.6) * len(DOCUMENT)
    assert together[0].cached_tokens == 0 and together[-1].cached_tokens >= len(DOCUMENT) - 1


@each_backend
@pytest.mark.parametrize("series", ["g1", None])
def test_a_turn_costs_its_new_tokens_and_gives_the_uncached_reply(backend, series, monkeypatch):
    model = rwkv_of(tiny_weights(), backend, series=series)
    plain = runner.Rwkv(model._model, cache_mb=0)
    messages = [{"role": "system", "content": DOCUMENT}]
    shapes = watch_reads(model, monkeypatch)
    for turn in range(4):
        messages.append({"role": "user", "content": f"This is question number {turn}."})
        reply = model.chat(messages, max_tokens=5)
        reply.read()
        assert not turn or count(shapes) < 85 < reply.cached_tokens
        assert reply.tokens == [token.id for token in plain.chat(messages, max_tokens=5)]
        messages.append({"role": "assistant", "content": "Indeed."})
        shapes.clear()
    other = model.chat([messages[0], {"role": "user", "content": "Another chat"}], max_tokens=1)
    other.read()
    assert other.cached_tokens >= len(DOCUMENT)


@each_backend
def test_the_models_own_reply_is_not_read_again(backend, monkeypatch):
    model, messages = tiny_model(backend), [{"role": "user", "content": "Hi"}]
    script(model, monkeypatch, f" {DOCUMENT}!\n\nUser:")
    messages += [{"role": "assistant", "content": model.chat(messages).read()}, messages[0]]
    second = model.chat(messages, max_tokens=0)
    second.read()
    assert second.prompt_tokens - second.cached_tokens == len(": Hi\n\nAssistant:")


def test_prompts_after_different_states_share_nothing():
    model, states = tiny_model(), [None]
    for text in ("one.", "two."):
        (reading := model.generate(text, max_tokens=0)).read()
        states.append(reading.state)
    runs = [model.generate(DOCUMENT, state=state, max_tokens=1) for state in states * 2]
    assert [run.cached_tokens for run in model.batch(runs)] == [0] * 3 + [len(DOCUMENT) - 1] * 3


@pytest.mark.parametrize("megabytes", [0.001, 1])
def test_prompts_that_wait_for_a_shared_prefill_go_on_if_it_is_cancelled_or_not_kept(
    megabytes, monkeypatch
):
    model = tiny_model()
    expected = model.generate(DOCUMENT, max_tokens=3).read()
    monkeypatch.setattr(model._model.backend, "prefill_chunk_size", 20)
    engine = CachingEngine(model._model.network, 4, PrefixCache(megabytes), keeps_ends=True)
    first, *others = (model._model.completion(DOCUMENT, max_tokens=3) for _ in range(3))
    for request in (first, *others):
        engine.submit(request)
    engine.step()
    engine.cancel(first)
    while len(engine):
        engine.step()
    assert [request.text for request in others] == [expected] * 2
    assert not engine._plans and not engine._awaited


def test_an_ended_request_holds_its_batchs_state_only_if_its_client_asked():
    model = tiny_model()
    engine = CachingEngine(model._model.network, 4, PrefixCache(1), keeps_ends=True)
    requests = [model._model.completion("a", max_tokens=3, ignore_eos=True) for _ in range(3)]
    asking, _, cancelled = requests
    asking.keeps_state = True
    for request in requests:
        engine.submit(request)
    engine.step()
    engine.cancel(cancelled)
    while len(engine):
        engine.step()
    assert [request.kept is not None for request in requests] == [True, False, False]
