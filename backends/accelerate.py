"""Threaded SIMD kernels as MLX primitives."""

from runner.backends.cpu import Cpu


class Accelerate(Cpu):
    name = "accelerate"
