import random

import pytest

from runner.engine.base import PREFILL_PERIOD
from runner.engine.prefix import CachingEngine, PrefixCache
from runner.engine.turns import TURN
from support.text import tiny_model, watch_reads

ENDLESS = 10**6
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "penalty_decay": 0.9}
OPTIONS = [{}, PENALTIES, {"repeat_penalty": 1.5, "logprobs": 2}, {"grammar": "start: /[a-z]+!/"}]


@pytest.fixture(scope="module", params=["auto", "runs-ahead"])
def model(request):
    return tiny_model(request.param)


@pytest.fixture
def lag(model):
    """Steps between the choice of a token and its delivery."""
    return int(model._model.backend.runs_ahead)


def submit(model, engine, owner, prompt="a", max_tokens=ENDLESS, **options):
    request = model._model.completion(prompt, max_tokens=max_tokens, **options)
    request.owner = owner
    engine.submit(request)
    return request


def steps_until(engine, condition):
    for step in range(10_000):
        if condition():
            return step
        engine.step()
    raise AssertionError("it never came")


def test_an_owner_of_every_row_gives_some_up_at_once_and_gets_them_back(model, lag):
    engine = model._model.engine(8)
    many = [submit(model, engine, "many") for _ in range(16)]
    engine.step()
    others = [submit(model, engine, "other", max_tokens=5) for _ in range(6)]
    engine.step()
    assert sum(request in engine.batch for request in many) == 4
    assert steps_until(engine, lambda: others[0].done) == 4 + lag
    steps_until(engine, lambda: all(request.done for request in others))
    engine.step()
    assert set(engine.batch) == set(many[:8])


def test_more_owners_than_rows_take_turns(model, lag):
    engine = model._model.engine(2)
    endless = [submit(model, engine, owner) for owner in range(3)]
    short = submit(model, engine, "short", max_tokens=5)
    assert steps_until(engine, lambda: short.done) == TURN + 5 + lag
    steps_until(engine, lambda: len(endless[0].tokens) == 4 * TURN)
    assert all(len(request.tokens) >= 3 * TURN for request in endless)


@pytest.mark.parametrize("owners", [1, 4])
def test_long_prompts_in_every_row_delay_a_short_request_by_a_few_chunks(
    model, lag, owners, monkeypatch
):
    monkeypatch.setattr(model._model.backend, "prefill_chunk_size", 16)
    engine, shapes = model._model.engine(4), watch_reads(model, monkeypatch)
    for row in range(4):
        submit(model, engine, row % owners, str(row) * 5000)
    engine.step()
    shapes.clear()
    short = submit(model, engine, "short", "Hi!", max_tokens=2 * PREFILL_PERIOD)
    assert steps_until(engine, lambda: short.done) == 2 * PREFILL_PERIOD + lag
    assert 1 <= shapes.count((1, 16)) <= 3


def test_prefill_goes_by_owner_however_many_prompts_each_has(model, lag, monkeypatch):
    monkeypatch.setattr(model._model.backend, "prefill_chunk_size", 16)
    engine = model._model.engine(8)
    for row in range(7):
        submit(model, engine, "many", str(row) * 5000)
    one = submit(model, engine, "one", "b" * (10 * 16 + 1), max_tokens=1)
    assert steps_until(engine, lambda: one.done) <= 20 + lag


@pytest.mark.parametrize("capacity", [1, 3])
def test_a_request_that_is_paused_gets_the_answer_that_it_gets_alone(model, capacity, monkeypatch):
    draw = random.Random(capacity)
    for module in ("base", "turns"):
        monkeypatch.setattr(f"runner.engine.{module}.TURN", 3)
    monkeypatch.setattr(model._model.backend, "prefill_chunk_size", 16)
    engine = CachingEngine(model._model.network, capacity, PrefixCache(1), keeps_ends=True)
    paused, pause = [], engine._pause
    monkeypatch.setattr(engine, "_pause", lambda each: paused.append(each) or pause(each))
    alone = {}
    for seed in range(12):
        prompt = "It begins as the others do. " * draw.randint(0, 2) + str(seed)
        options = OPTIONS[seed % 4] | {"seed": seed, "max_tokens": draw.randint(1, 14)}
        request = submit(model, engine, seed % 5, prompt, **options)
        alone[request] = [token.id for token in model.generate(prompt, **options)]
        for _ in range(draw.randrange(2)):
            engine.step()
            assert len(engine.batch) <= capacity
    steps_until(engine, lambda: engine._paused)
    engine.cancel(next(iter(engine._paused)))
    steps_until(engine, lambda: not len(engine))
    for request, tokens in alone.items():
        assert request.tokens == tokens or request.finish_reason == "cancelled"
    assert len(paused) > 5 and not engine._paused and not engine._joined
