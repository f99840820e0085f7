"""The reference backend: the plain definitions, in float32."""

import mlx.core as mx
import numpy as np

from runner.backends import host
from runner.backends.base import Backend


class Cpu(Backend):
    name = "cpu"

    @classmethod
    def find_device(cls) -> str:
        return host.processor_name()

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        # NumPy's BLAS is tuned everywhere, while MLX's is 70 times slower on Linux. NumPy also
        # multiplies each item of a batch on its own, so an item cannot depend on the others.
        with host.blas_threads(self.threads), np.errstate(all="ignore"):
            return mx.array(np.asarray(a) @ np.asarray(b))
