"""Where a recording's buffers lie in one piece of memory, and its calls at real addresses.

The memory starts with the step's host inputs, then the results that the host reads. Those two
ranges are copied from and to pinned memory, at the same offsets, by the graph itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from runner.backends.gpu.expressions import Buffer
from runner.backends.gpu.launch import Program, ceil_div
from runner.backends.gpu.recording import Kernel, Recording
from runner.backends.gpu.slots import BoundCall, Memory

_HEADER = 256  # bytes at the start, where the pinned memory has the two copies' tables


class Plan:
    def __init__(self, recording: Recording, host_inputs: Sequence[Buffer]) -> None:
        self.recording, self.host_inputs = recording, host_inputs
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = _HEADER
        self.inputs_end = self._place(host_inputs)
        reports = [buffer for buffer, (shape, _) in recording.results if len(shape) == 1]
        self.reports_end = self._place(reports)
        self._place(buffer for buffer, _ in recording.results if buffer not in reports)
        self._place_scratch()

    def prepare(self, memory: Memory) -> list[Any]:
        """Write the copies' tables, and give the pinned bytes of each host input."""
        device, pinned = memory.address, memory.pinned_address
        memory.pinned[:48].view(np.int64)[:] = (
            *(pinned + _HEADER, device + _HEADER, self.inputs_end - _HEADER),
            *(device + self.inputs_end, pinned + self.inputs_end),
            self.reports_end - self.inputs_end,
        )
        return [memory.pinned[self.offsets[each] :][: each.nbytes] for each in self.host_inputs]

    def bind(self, memory: Memory, elsewhere: Mapping[Buffer, int]) -> list[list[BoundCall]]:
        """Its stages in this memory, given the addresses of the other arguments and constants."""
        at = {buffer: memory.address + offset for buffer, offset in self.offsets.items()}
        at |= elsewhere
        stages: list[list[BoundCall]] = [
            [(work, [at[each] for each in (*inputs, *outputs)]) for work, inputs, outputs in stage]
            for stage in self.recording.stages
        ]
        if self.host_inputs:
            stages.insert(0, [copy_call(memory.pinned_address, 1, self.inputs_end)])
        if reported := self.reports_end - self.inputs_end:
            stages.append([copy_call(memory.pinned_address + 24, 1, reported)])
        return stages

    def _place(self, buffers: Iterable[Buffer]) -> int:
        for buffer in buffers:
            self.offsets[buffer] = self.nbytes
            self.nbytes += aligned(buffer.nbytes)
        return self.nbytes

    def _place_scratch(self) -> None:
        """It is used again as soon as it is free, so that it stays in the card's cache."""
        stages = self.recording.stages
        scratch = [
            [each for call in stage for each in call.outputs if each not in self.offsets]
            for stage in stages
        ]
        last_use = {each: index for index, made in enumerate(scratch) for each in made}
        for index, stage in enumerate(stages):
            last_use |= {each: index for call in stage for each in call.inputs if each in last_use}
        ending: defaultdict[int, list[Buffer]] = defaultdict(list)
        for buffer, index in last_use.items():
            ending[index].append(buffer)
        free: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by size
        for index, made in enumerate(scratch):
            for buffer in made:
                if free[buffer.nbytes]:
                    self.offsets[buffer] = free[buffer.nbytes].pop()
                else:
                    self._place([buffer])
            for buffer in ending[index]:
                free[buffer.nbytes].append(self.offsets[buffer])


def copy_call(table: int, entries: int, longest: int) -> BoundCall:
    """copy.h, for the table at this address."""
    program = Program("copy", 256, (), (("table", mx.int64),), (), ("pieces",))
    pieces = min(ceil_div(longest, 1 << 12), ceil_div(2048, entries) + 3)
    return Kernel(program, entries * pieces, (pieces,)), [table]


def aligned(nbytes: Any) -> Any:
    """Rounded up as cuBLAS likes. It may be a NumPy array."""
    return (nbytes + 255) // 256 * 256
