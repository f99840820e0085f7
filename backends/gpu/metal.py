"""Apple GPUs."""

from functools import cache
from typing import Any

import mlx.core as mx

from runner.backends.gpu.launch import Launch, Program, read_source
from runner.backends.gpu.merging import Gpu
from runner.errors import BackendError


class Metal(Gpu):
    name = "metal"
    memory_entry = "max_recommended_working_set_size"
    few_rows = 8

    @classmethod
    def find_device(cls) -> str:
        if not mx.metal.is_available():
            raise BackendError("it needs a Mac with Apple silicon")
        return str(mx.device_info(mx.Device(mx.gpu))["device_name"])

    def launch(self, launch: Launch) -> list[mx.array]:
        # An array with no axes reaches the kernel as a plain number.
        sizes = [mx.array(size, mx.int32) for size in launch.sizes.values()]
        kernel = _build(launch.program())
        return list(kernel(inputs=[*launch.inputs.values(), *sizes], **launch.layout()))


@cache
def _build(program: Program) -> Any:
    return mx.fast.metal_kernel(
        name=program.kernel,
        input_names=[*(name for name, _ in program.inputs), *program.sizes],
        output_names=[name for name, _ in program.outputs],
        header=program.header(read_source("metal")),
        source=program.body("threadgroup_position_in_grid.x", "thread_position_in_threadgroup.x"),
    )
