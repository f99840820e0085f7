"""A failed allocation in the native kernels is a MemoryError, and the backend stays usable."""

import subprocess
import sys

import mlx.core as mx
import pytest

# Runs in its own process, since it limits the address space.
SCRIPT = """
import resource
import mlx.core as mx
import numpy as np
from runner.backends import open_backend
from runner.models.layers import Linear

backend = open_backend("accelerate", threads=3)
up, down = Linear(backend, np.ones((4096, 1))), Linear(backend, np.ones((1, 4096)))
both = backend.compile(lambda x: down(up(x)))
many, few = mx.ones((1 << 16, 1)), mx.ones((200, 1))  # 1 GB of activations, and 3 MB
weight = np.empty((1 << 14, 1 << 14), np.float16)
queries = mx.ones((4, 6, 1))
source = backend.new_keys_values(1, 1 << 22, 1, 1)  # never touched: its scores do not fit
mx.eval(many, source, both(few))

with open("/proc/self/statm") as statm:
    limit = int(statm.read().split()[0]) * resource.getpagesize() + (16 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

attempts = {
    "weights": lambda: backend.pack(weight),
    "output": lambda: mx.eval(up(many)),
    "cache": lambda: mx.eval(backend.new_cache(1 << 16, 4096)),
    "program": lambda: mx.eval(both(many)),
    "logits": lambda: backend.for_sampling(both(many)),
    "task": lambda: mx.eval(backend.attention(queries, source, mx.array([0] * 4))),
}
for name, attempt in attempts.items():
    try:
        attempt()
    except MemoryError:
        print(name)
    assert (np.asarray(both(few)) == 4096).all(), name

try:
    print("lazy", np.isnan(np.asarray(both(many))).all())
except MemoryError:
    print("lazy True")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.skipif(mx.cuda.is_available(), reason="MLX's CUDA build raises its own error")
def test_each_failed_allocation_raises_memory_error(tmp_path):
    pytest.importorskip("runner.backends._native")
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr
    expected = ["weights", "output", "cache", "program", "logits", "task", "lazy True"]
    assert run.stdout.splitlines() == expected
