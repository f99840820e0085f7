"""What can be known of the Metal backend without a Mac: MLX's own text for each program."""

import re
import shutil
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from runner.backends.gpu.checks import CHECKS, Problem
from runner.backends.gpu.metal import Metal
from runner.models.builder import Builder
from runner.models.layers import Linear
from runner.models.rwkv.network import RwkvNetwork
from runner.weights.quantize import dense, quantize
from support import ROOT
from support.random_weights import random_rwkv

CLANG = next(filter(shutil.which, [*(f"clang-{n}" for n in range(16, 30)), "clang"]), None)
MAX_BUFFERS, DEFAULT_DEVICE = 31, mx.default_device()


class Traced(Metal):
    """Its launches can be traced anywhere, and are never run."""

    device = mx.cpu

    def __init__(self, precision):
        super().__init__(precision)
        self.checking, self.launched = True, {}

    def memory(self):
        return 2**28

    def compile(self, function):
        return function

    def launch(self, launch):
        with mx.stream(DEFAULT_DEVICE):  # where there is Metal, MLX traces for the GPU alone
            outputs = super().launch(launch)
        self.launched[launch.program()] = outputs[0]
        return outputs


def programs(precision, versions):
    """Each program of the self-checks, and of prefill and decoding, with MLX's text for it."""
    backend, events = Traced(precision), []
    networks = [RwkvNetwork(Builder(random_rwkv(version), backend)) for version in versions]

    def everything(_):
        for check in dict.fromkeys(CHECKS.values()):
            check(Problem(backend))
        for network in networks:
            for shape in [(1, 1), (3, 1), (1, 40)]:
                network.logits(network(np.zeros(shape, int), network.new_state(shape[0]))[0])
        return list(backend.launched.values())

    mx.export_function(events.append, everything, mx.zeros(1))
    return {event["arguments"][1] for event in events if event.get("name") == "CustomKernel"}


@pytest.fixture(scope="module")
def sources():
    wanted = [("float16", ["4", "6", "7"]), ("int4", ["7"]), ("bfloat16", [])]
    return sorted(set().union(*(programs(*each) for each in wanted)))


def test_every_program_binds_no_more_buffers_than_metal_has(sources):
    kernels = {re.search(r"void custom_kernel_([a-z]+\d?)", source)[1] for source in sources}
    assert kernels >= {"gemv", "attention", "sample", "wkv", "epilogue"}
    assert 20 < max(source.count("[[buffer(") for source in sources) <= MAX_BUFFERS


def type_errors(source):
    header = (ROOT / "tests" / "support" / "metal.h").read_text()
    command = [CLANG, "-x", "clcpp", "-cl-std=clc++2021", "-target", "spir64", "-cl-no-stdinc"]
    command += ["-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64", "-fsyntax-only", "-w", "-"]
    text = header + source.replace("[[kernel]]", "__kernel")
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False).stderr


@pytest.mark.skipif(
    not CLANG or sys.platform != "linux", reason="it needs Linux, and clang 16 or later"
)
def test_every_program_type_checks_with_real_address_spaces(sources):
    assert [errors for errors in map(type_errors, sources) if errors] == []
    marker = "start_next_kernel();"
    for fault in ("min(block, uint(1));", "threadgroup float* p = (device float*)nullptr;"):
        assert type_errors(sources[0].replace(marker, marker + fault))


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("scale", [1, 1 / 64])
def test_a_quantised_product_of_several_rows_is_mlxs_own(precision, scale):
    backend, random = Traced(precision), np.random.default_rng(0)
    weight, x = random.normal(size=(24, 128)), random.normal(size=(9, 128)).astype(np.float16)
    matrix = Linear(backend, weight).projection.matrix
    backend.unpack = None  # so no matrix is expanded
    with mx.stream(mx.cpu):
        found = np.array(backend.product(mx.array(x), matrix, scale=scale))
    expected = x @ dense(quantize(weight, backend.bits)).astype(float).T * scale
    assert np.abs(found - expected).max() < 1e-2 * np.abs(expected).max()
