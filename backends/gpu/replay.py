"""A decoding step that is captured once as a graph over fixed slots, and then replayed.

MLX builds its graph anew at every step, which takes longer than a card takes to run it. Here a
step costs the host one call. Its inputs, results and scratch space are one piece of memory from
the pool, and there is a graph for each set of addresses that it has been called with.
"""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.gpu.expressions import Buffer, UnsupportedError
from runner.backends.gpu.launch import Program, ceil_div
from runner.backends.gpu.recording import Kernel, Recording, record
from runner.backends.gpu.slots import BoundCall, Device, Memory, Pool, Slots, Wait, as_bytes
from runner.backends.step import Rows, Step, StepFunction, runs
from runner.backends.tracing import Structure, flatten, unflatten

MAX_PLANS, MAX_GRAPHS = 128, 256  # the least recently used go first
_LEAVES = (mx.array, np.ndarray, Slots)
_HEADER = 256  # bytes at the start of the pinned memory, for the two copies' tables

Value = TypeVar("Value")


def slot_count(rows: int) -> int:
    """Rounded up, so that a batch whose size wanders needs few graphs."""
    step = 1 if rows <= 4 else 4 if rows <= 16 else max(8, 1 << (rows - 1).bit_length() - 4)
    return ceil_div(rows, step) * step


@dataclass(frozen=True, eq=False)
class _Plan:
    """Where a recording's buffers go. Host inputs, then reported results, start the memory."""

    recording: Recording
    structure: Structure  # of the results
    offsets: dict[Buffer, int]
    constants: dict[Buffer, int]  # their addresses
    views: Sequence[mx.array]  # which keep those valid
    inputs_end: int
    reports_end: int
    nbytes: int


class Replayer:
    """What all of a backend's steps share. Any thread may use it."""

    def __init__(self, device: Device) -> None:
        self.pool = Pool(device)
        self.lock = threading.RLock()
        self.plans: OrderedDict[Hashable, _Plan | None] = OrderedDict()
        self.graphs: OrderedDict[Hashable, Callable[[], Wait]] = OrderedDict()


class ReplayedStep(Step):
    """If the function holds an operation that only MLX can run, it goes to `fallback` instead."""

    def __init__(self, function: StepFunction, replayer: Replayer, fallback: Step) -> None:
        super().__init__(function)
        self.replays = True  # whether its latest call was replayed
        self._replayer, self._pool, self._fallback = replayer, replayer.pool, fallback
        self._shared: Sequence[mx.array] = []
        self._views: Sequence[mx.array] = []
        self._addresses: list[int] = []

    def __call__(self, rows: Any, shared: Any = None) -> tuple[Any, Any]:
        leaves, structure = flatten(rows, _LEAVES)
        shared_arrays, shared_structure = flatten(shared)
        count = len(leaves[0])
        kinds = tuple([(leaf.shape[1:], type(leaf.dtype), leaf.dtype) for leaf in leaves])
        signature = kinds, tuple([(array.shape, array.dtype) for array in shared_arrays])
        key = self.function, slot_count(count), structure, shared_structure, signature
        with self._replayer.lock:
            plan = _cached(self._replayer.plans, key, MAX_PLANS, lambda: self._plan(rows, shared))
            self.replays = plan is not None
            if plan:
                return self._replay(plan, leaves, shared_arrays), shared
        return self._fallback(_as_mlx(rows), shared)

    def gather(self, parts: Sequence[Rows]) -> Any:
        if not self.replays:
            return self._fallback.gather([(_as_mlx(tree), rows) for tree, rows in parts])
        with self._replayer.lock:
            return self._gather(parts)

    def _plan(self, rows: Any, shared: Any) -> _Plan | None:
        leaves, _ = flatten(rows, _LEAVES)
        arrays, structure = flatten((rows, shared), _LEAVES)
        slots, results = slot_count(len(leaves[0])), []
        specs = [((slots, *leaf.shape[1:]), _dtype(leaf)) for leaf in leaves]
        specs += [(array.shape, array.dtype) for array in arrays[len(leaves) :]]

        def graph(*arguments: mx.array) -> list[mx.array]:
            outputs, own_structure = flatten(self.function(*unflatten(structure, arguments))[0])
            results.append(own_structure)
            return outputs

        try:
            recording = record(graph, specs)
        except UnsupportedError:
            return None
        used = dict.fromkeys(
            buffer for stage in recording.stages for call in stage for buffer in call.inputs
        )
        views = {each: as_bytes(each.constant) for each in used if each.constant is not None}
        constants = dict(zip(views, self._pool.addresses(list(views.values())), strict=True))
        alignment = self._pool.device.alignment
        if any(address % alignment and each.nbytes > 8 for each, address in constants.items()):
            return None  # it is a slice of some array
        pairs = zip(recording.arguments, leaves, strict=False)
        offsets, *ends = _lay_out(
            recording, [each for each, leaf in pairs if type(leaf) is np.ndarray]
        )
        return _Plan(recording, results[0], offsets, constants, list(views.values()), *ends)

    def _replay(self, plan: _Plan, leaves: list[Any], shared: Sequence[mx.array]) -> Any:
        count, pool = len(leaves[0]), self._pool
        if loose := [n for n, leaf in enumerate(leaves) if type(leaf) is mx.array]:
            gathered = self._gather([([leaves[n] for n in loose], range(count))])
            for n, slots in zip(loose, gathered, strict=True):
                leaves[n] = slots
        self._locate(shared)
        lease = pool.lease(plan.nbytes, plan.reports_end)
        memory, addresses = lease.memory, []
        for buffer, leaf in zip(plan.recording.arguments, leaves, strict=False):
            if type(leaf) is np.ndarray:
                staged = memory.pinned[plan.offsets[buffer] :][: buffer.nbytes]
                staged[: leaf.nbytes], staged[leaf.nbytes :] = leaf.reshape(-1).view(np.uint8), 0
                addresses.append(memory.address + plan.offsets[buffer])
            else:
                addresses.append(leaf.address)
        addresses += self._addresses
        pinned = memory.pinned.ctypes.data
        memory.pinned[:48].view(np.int64)[:] = (
            *(pinned + _HEADER, memory.address + _HEADER, plan.inputs_end - _HEADER),
            *(memory.address + plan.inputs_end, pinned + plan.inputs_end),
            plan.reports_end - plan.inputs_end,
        )
        key = plan, memory.address, pinned, *addresses
        graph = _cached(
            self._replayer.graphs,
            key,
            MAX_GRAPHS,
            lambda: pool.device.capture(_bind(plan, memory, addresses)),
        )
        memory.wait = pool.latest = graph()
        memory.needs = plan, self._views
        results = [
            Slots(
                pool.device,
                lease,
                plan.offsets[buffer],
                (count, *shape[1:]),
                dtype,
                len(shape) == 1,
            )
            for buffer, (shape, dtype) in plan.recording.results
        ]
        return unflatten(plan.structure, results)

    def _locate(self, shared: Sequence[mx.array]) -> None:
        """Finding addresses waits for the card, so it is done only for new arrays."""
        same = len(shared) == len(self._shared) and all(
            map(lambda a, b: a is b, shared, self._shared)
        )
        if not same:
            self._views = [as_bytes(array) for array in shared]
            self._shared, self._addresses = shared, self._pool.addresses(self._views)

    def _gather(self, parts: Sequence[Rows]) -> Any:
        """All in one launch. Spare slots are zeroed."""
        leaves, structure = flatten(parts[0][0], _LEAVES)
        row_bytes = np.array([math.prod(leaf.shape[1:]) * _dtype(leaf).size for leaf in leaves])
        count = sum(len(rows) for _, rows in parts)
        sizes = _aligned(row_bytes * slot_count(count))
        offsets = np.cumsum(sizes) - sizes
        views: list[mx.array] = []
        pieces, tree = [], None  # a piece is each leaf's first address, and a row count
        for own_tree, rows in parts:
            if own_tree is not tree:
                tree, starts = own_tree, self._starts(flatten(own_tree, _LEAVES)[0], views)
            pieces += [(starts + run.start * row_bytes, run.stop - run.start) for run in runs(rows)]
        pieces.append((0 * row_bytes, slot_count(count) - count))
        lease = self._pool.lease(int(sizes.sum()), 24 * len(pieces) * len(leaves))
        memory = lease.memory
        lengths = np.array([[length] for _, length in pieces]) * row_bytes
        targets = memory.address + offsets + np.cumsum(lengths, axis=0) - lengths
        table = np.stack([np.array([starts for starts, _ in pieces]), targets, lengths], axis=-1)
        memory.pinned[: table.nbytes] = table.reshape(-1).view(np.uint8)
        copy = _copy(memory.pinned.ctypes.data, lengths.size, int(lengths.max()))
        capture = partial(self._pool.device.capture, [[copy]])
        graph = _cached(self._replayer.graphs, (copy[0], *copy[1]), MAX_GRAPHS, capture)
        memory.wait = self._pool.latest = graph()
        memory.needs = views
        return unflatten(
            structure,
            [
                Slots(self._pool.device, lease, offset, (count, *leaf.shape[1:]), _dtype(leaf))
                for leaf, offset in zip(leaves, offsets.tolist(), strict=True)
            ],
        )

    def _starts(self, leaves: Sequence[Any], views: list[mx.array]) -> NDArray[np.int64]:
        """Each leaf's address. Those of MLX arrays last as long as what is added to `views`."""
        upload = self._pool.device.uploader
        leaves = [
            upload(leaf, _dtype(leaf)) if type(leaf) is np.ndarray else leaf for leaf in leaves
        ]
        own = [as_bytes(leaf) for leaf in leaves if type(leaf) is mx.array]
        views += own
        found = iter(self._pool.addresses(own))
        return np.array(
            [next(found) if type(leaf) is mx.array else leaf.address for leaf in leaves]
        )


def _lay_out(
    recording: Recording, host_inputs: Sequence[Buffer]
) -> tuple[dict[Buffer, int], int, int, int]:
    """Each buffer's offset; and where the inputs, the reports and the whole end."""
    offsets: dict[Buffer, int] = {}
    end = _HEADER

    def place(buffers: Sequence[Buffer]) -> int:
        nonlocal end
        for buffer in buffers:
            offsets[buffer], end = end, end + _aligned(buffer.nbytes)
        return end

    inputs_end = place(host_inputs)
    reports_end = place([buffer for buffer, (shape, _) in recording.results if len(shape) == 1])
    place([buffer for buffer, _ in recording.results if buffer not in offsets])
    # Scratch space is used again as soon as it is free, so that it stays in the card's cache.
    touched = [
        dict.fromkeys(buffer for call in stage for buffer in (*call.inputs, *call.outputs))
        for stage in recording.stages
    ]
    last_use = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers}
    free: defaultdict[int, list[int]] = defaultdict(list)
    scratch: set[Buffer] = set()
    for index, stage in enumerate(recording.stages):
        for buffer in [each for call in stage for each in call.outputs if each not in offsets]:
            scratch.add(buffer)
            if free[buffer.nbytes]:
                offsets[buffer] = free[buffer.nbytes].pop()
            else:
                place([buffer])
        for buffer in touched[index]:
            if buffer in scratch and last_use[buffer] == index:
                free[buffer.nbytes].append(offsets[buffer])
    return offsets, inputs_end, reports_end, end


def _bind(plan: _Plan, memory: Memory, arguments: Sequence[int]) -> list[list[BoundCall]]:
    """The plan's calls at these addresses, between the copies from and to the pinned memory."""
    at = {buffer: memory.address + offset for buffer, offset in plan.offsets.items()}
    at |= plan.constants | dict(zip(plan.recording.arguments, arguments, strict=True))
    stages: list[list[BoundCall]] = [
        [(work, [at[each] for each in (*inputs, *outputs)]) for work, inputs, outputs in stage]
        for stage in plan.recording.stages
    ]
    table = memory.pinned.ctypes.data
    if plan.inputs_end > _HEADER:
        stages.insert(0, [_copy(table, 1, plan.inputs_end)])
    if plan.reports_end > plan.inputs_end:
        stages.append([_copy(table + 24, 1, plan.reports_end - plan.inputs_end)])
    return stages


def _copy(table: int, entries: int, longest: int) -> BoundCall:
    program = Program("copy", 256, (), (("table", mx.int64),), (), ("pieces",))
    pieces = min(ceil_div(longest, 1 << 12), ceil_div(2048, entries) + 3)
    return Kernel(program, entries * pieces, (pieces,)), [table]


def _aligned(nbytes: Any) -> Any:
    return (nbytes + 255) // 256 * 256


def _dtype(leaf: Any) -> mx.Dtype:
    name = leaf.dtype.name.replace("bool", "bool_") if type(leaf) is np.ndarray else None
    dtype: mx.Dtype = getattr(mx, name) if name else leaf.dtype
    return dtype


def _as_mlx(tree: Any) -> Any:
    leaves, structure = flatten(tree, _LEAVES)
    return unflatten(structure, [leaf[:] if type(leaf) is Slots else leaf for leaf in leaves])


def _cached(
    cache: OrderedDict[Hashable, Value], key: Hashable, limit: int, make: Callable[[], Value]
) -> Value:
    if key not in cache:
        cache[key] = make()
        if len(cache) > limit:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]
