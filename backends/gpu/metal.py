"""Apple GPUs. Our kernels have not been timed on one, so products of several rows are MLX's."""

from dataclasses import replace
from functools import cache
from typing import Any

import mlx.core as mx

from runner.backends.gpu.backend import Gpu
from runner.backends.gpu.launch import Launch, Program, read_source
from runner.backends.types import Matrix
from runner.errors import BackendError


class Metal(Gpu):
    name = "metal"
    memory_entry = "max_recommended_working_set_size"

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        super().__init__(precision, threads)
        mx.set_wired_limit(self.memory())  # or macOS may page the weights out between steps

    @classmethod
    def find_device(cls) -> str:
        if not mx.metal.is_available():
            raise BackendError("it needs a Mac with Apple silicon")
        if not mx.device_count(mx.gpu):
            raise BackendError("no Metal device is visible, as in a sandbox or a virtual machine")
        return str(mx.device_info(mx.Device(mx.gpu))["device_name"])

    def build(self, program: Program, launch: Launch | None) -> None:
        assert launch, "Metal replays nothing"
        # Only a run compiles a kernel and checks its threadgroup's size, so run it with no work.
        # Small arrays must stay small: their size decides their address space.
        inputs = {
            name: mx.zeros((min(array.size, 8),), array.dtype)
            for name, array in launch.inputs.items()
        }
        outputs = {name: ((8,), dtype) for name, (_, dtype) in launch.outputs.items()}
        mx.eval(
            launch_on_metal(replace(launch, blocks=1, inputs=inputs, outputs=outputs), idle=True)
        )

    def launch(self, launch: Launch) -> list[mx.array]:
        return launch_on_metal(launch)

    def product(
        self, x: mx.array, matrix: Matrix, bias: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        if matrix.bits is None:
            return super().product(x, matrix, bias, scale)
        # It sums in its input's type, so a product that needs room is taken in float32.
        x = x if scale == 1 else x.astype(mx.float32) * scale
        words, scales, biases = matrix.arrays
        y = mx.quantized_matmul(x, words, scales, biases, group_size=matrix.group, bits=matrix.bits)
        return y if bias is None else y + bias.astype(y.dtype)


def launch_on_metal(launch: Launch, idle: bool = False) -> list[mx.array]:
    # An array with no axes reaches the kernel as a plain number.
    sizes = [mx.array(size, mx.int32) for size in (*launch.sizes.values(), int(idle))]
    kernel = _kernel(launch.program())
    return list(kernel(inputs=[*launch.inputs.values(), *sizes], **launch.layout()))


@cache
def _kernel(program: Program) -> Any:
    body = program.body("threadgroup_position_in_grid.x", "thread_position_in_threadgroup.x")
    return mx.fast.metal_kernel(
        name=program.kernel,
        input_names=[*(name for name, _ in program.inputs), *program.sizes, "idle"],
        output_names=[name for name, _ in program.outputs],
        header=program.header(read_source("metal")),
        source=f"if (idle) return;\n{body}",
    )
