import pytest

import runner
from runner.backends import open_backend
from runner.loading import prepare
from runner.weights.rwkv import open_rwkv
from support.checkpoints import write_torch
from support.random_weights import random_rwkv


@pytest.mark.parametrize("precision", ["auto", "int4"])
def test_a_model_is_refused_only_if_it_would_not_fit(
    tmp_path, monkeypatch, backend_name, precision
):
    tensors = random_rwkv(width=256)
    path = write_torch(tmp_path / "a.pth", tensors)
    backend, matrix = open_backend(backend_name, precision), tensors["blocks.0.ffn.key.weight"]
    with backend.active():
        size = backend.pack(matrix).nbytes / matrix.size * sum(t.size for t in tensors.values())
    monkeypatch.setattr(type(backend), "memory", lambda _: int(size * 1.1))
    prepare(lambda: open_rwkv(path), backend_name, precision, None)
    monkeypatch.setattr(type(backend), "memory", lambda _: int(size * 0.9))
    with pytest.raises(
        runner.BackendError, match=f"needs about .* GB on {backend_name}, which has"
    ):
        prepare(lambda: open_rwkv(path), backend_name, precision, None)
