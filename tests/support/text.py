"""Tiny RWKV models for the tests of everything above the network."""

import ast
from itertools import pairwise

import mlx.core as mx
import numpy as np

import runner
from runner.backends import open_backend
from runner.backends.cpu import Cpu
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


def rwkv_of(weights, backend="auto", name="tiny"):
    return runner.Rwkv(RwkvModel(Checkpoint(name, weights), backend_for(backend)))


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
    shapes, embed = [], model._model.network.backend.embed

    def watching(table, ids):
        shapes.append(tuple(ids.shape))
        return embed(table, ids)

    monkeypatch.setattr(model._model.network.backend, "embed", watching)
    return shapes
