"""Tiny RWKV models for the tests of everything above the network."""

import ast
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

import runner
from runner.backends import open_backend
from runner.backends.cpu import Cpu
from runner.engine.rwkv import RwkvEngine
from runner.engine.sampler import LogitProcessor
from runner.models.rwkv.vocabulary import packaged_world
from runner.text.model import RwkvModel
from runner.weights import safetensors
from runner.weights.checkpoint import Checkpoint
from support.random_weights import random_rwkv


class RunsAhead(Cpu):
    """Decodes as a GPU does: samples with MLX, and queues a step before it reads the last."""

    xp = mx
    runs_ahead = True

    def for_sampling(self, logits):
        return logits


def backend_for(name):
    return RunsAhead() if name == "runs-ahead" else open_backend(name, "float32")


def tiny_weights(version="7", **sizes):
    return random_rwkv(version, **{"width": 64} | sizes)


def rwkv_of(weights, backend="auto", name="tiny", **settings):
    checkpoint = Checkpoint(name, weights, settings=settings)
    return runner.Rwkv(RwkvModel(checkpoint, backend_for(backend)))


def tiny_model(backend="auto", version="7", **sizes):
    return rwkv_of(tiny_weights(version, **sizes), backend)


def write_model(path, weights=None):
    safetensors.write(path, weights or tiny_weights())
    return path


def chain_weights(*chains, vocabulary=256, version="7"):
    """A model that follows each token with the next one in its chain, whatever came before."""
    weights = tiny_weights(version, layers=1, vocabulary=vocabulary)
    for name in ("blocks.0.att.output.weight", "blocks.0.ffn.value.weight", "head.weight"):
        weights[name][:] = 0
    for name in ("blocks.0.ln0", "ln_out"):
        weights[f"{name}.weight"][:], weights[f"{name}.bias"][:] = 1, 0
    following = {a: b for chain in chains for a, b in pairwise(chain)}
    for channel, (token, after) in enumerate(following.items()):
        weights["emb.weight"][token] = np.eye(64)[channel]
        weights["head.weight"][after, channel] = 16
    return weights


def chain_model(*chains, backend="auto", **sizes):
    return rwkv_of(chain_weights(*chains, **sizes), backend, "chain")


def world_entries():
    """The World vocabulary as Python itself reads it."""
    lines = packaged_world().read_text("utf-8").split("\n")[:-1]
    literals = ",".join(line[line.index(" ") : line.rindex(" ")] for line in lines)
    return [
        b"",
        *(t if type(t) is bytes else t.encode() for t in ast.literal_eval(f"[{literals}]")),
    ]


def watch_reads(model, monkeypatch):
    """A list that gains the (batch, time) shape of every input to the network."""
    shapes, network = [], model._model.network

    def watch(name):
        method = getattr(RwkvEngine, name)

        def watching(engine, ids, *others):
            if engine.backend is network.backend:
                shapes.append((*ids.shape, 1)[:2])
            return method(engine, ids, *others)

        monkeypatch.setattr(RwkvEngine, name, watching)

    watch("_forward")
    watch("_step")  # and not the network itself, which a replayed step does not call
    return shapes


def script(model, monkeypatch, text):
    """Makes the model want to write `text`, and then its end, wherever that is allowed."""
    loaded, sampling = model._model, model._model.sampling
    wanted = [*model.encode(text), loaded.tokenizer.end_of_text or 0]
    wish = _Wish(loaded.backend.xp, loaded.network.vocabulary, wanted)
    monkeypatch.setattr(
        loaded, "sampling", lambda *given: replace(sampling(*given), processors={wish: True})
    )


class _Step(NamedTuple):
    count: object


class _Wish(LogitProcessor):
    def __init__(self, xp, vocabulary, wanted):
        # Not `xp.arange`: MLX's is lazy, and a server's thread could not evaluate it.
        self.xp, self.tokens, self.wanted = xp, xp.array(np.arange(vocabulary)), xp.array(wanted)

    def start(self, settings):
        return _Step(self.xp.array([[0]]))

    def apply(self, logits, state):
        return self.xp.where(self.tokens == self.wanted[state.count], logits + 1000, logits)

    def advance(self, state, ids):
        return _Step(self.xp.minimum(state.count + 1, len(self.wanted) - 1))


def prompt_of(model, messages, **options):
    """The text that a chat asks the model to continue, with <0> for token 0."""
    reply = model.chat(messages, max_tokens=0, **options)
    reply.read()
    return "".join(model.decode([t]) if t else "<0>" for t in reply.state.tokens)
