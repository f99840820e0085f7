"""A step that is captured once as a graph over fixed slots, and then replayed.

MLX builds its graph anew at every step, which takes longer than a card takes to run it. Here a
step costs the host one call. Its inputs, results and scratch space are one piece of memory from
the pool, and there is a graph for each set of addresses that it has been called with.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.gpu.expressions import Buffer, UnsupportedError
from runner.backends.gpu.launch import TICKET, Program, ceil_div
from runner.backends.gpu.plan import Plan, aligned, copy_call
from runner.backends.gpu.recording import record
from runner.backends.gpu.slots import PAGE, Lease, Pool, Slots, Wait, as_bytes
from runner.backends.step import Rows, Step, StepFunction, runs
from runner.backends.tracing import Structure, flatten, unflatten

MAX_TRACES, MAX_GRAPHS = 128, 256  # the least recently used go first
_LEAVES = (Slots, np.ndarray, mx.array)

Value = TypeVar("Value")


def slot_count(rows: int) -> int:
    """Rounded up, so that a batch whose size wanders needs few graphs."""
    step = 1 if rows <= 8 else 4 if rows <= 16 else max(8, 1 << (rows - 1).bit_length() - 4)
    return ceil_div(rows, step) * step


@dataclass(frozen=True, eq=False)
class _Trace:
    plan: Plan
    structure: Structure  # of the results
    results: Sequence[tuple[int, tuple[int, ...], mx.Dtype]]  # offset, a row's shape, type
    constants: dict[Buffer, int]  # their addresses
    views: Sequence[mx.array]  # which keep those valid


@dataclass(frozen=True, eq=False)
class _Shared:
    """A step's caches and pools, which it reads and writes where they lie."""

    tree: Any
    signature: Any
    views: Sequence[mx.array]
    addresses: Sequence[int]


_NOTHING = _Shared(None, (), (), ())


class Replayer:
    """What all of a backend's steps share. Any thread may use it."""

    def __init__(self, pool: Pool, build: Callable[[Collection[Program]], bool]) -> None:
        """`build` says whether all the programs compile."""
        self.pool, self.build = pool, build
        self.lock = threading.RLock()
        self.traces: OrderedDict[Hashable, _Trace | None] = OrderedDict()
        self.graphs: OrderedDict[Hashable, Callable[[], Wait]] = OrderedDict()


class ReplayedStep(Step):
    """If the function holds an operation that only MLX can run, or a program that does not build,
    it goes to `fallback` instead.
    """

    def __init__(self, function: StepFunction, replayer: Replayer, fallback: Step) -> None:
        super().__init__(function)
        self.replays = True  # until it meets such an operation
        self._replayer, self._pool, self._fallback = replayer, replayer.pool, fallback
        self._shared = _NOTHING
        self._key: object = None
        self._trace: _Trace | None = None
        self._latest: Lease | None = None  # to let it go is to wait for it

    def __call__(self, rows: Any, shared: Any = None) -> tuple[Any, Any]:
        leaves, structure = flatten(rows, _LEAVES)
        kinds = [(leaf.shape[1:], type(leaf.dtype), leaf.dtype) for leaf in leaves]
        with self._replayer.lock:
            if self.replays and shared is not self._shared.tree:
                self._shared = self._locate(shared)
            key = slot_count(len(leaves[0])), structure, tuple(kinds), self._shared.signature
            if self.replays and key != self._key:
                traces, whole_key = self._replayer.traces, cast(Hashable, (self.function, key))
                trace = _cached(traces, whole_key, MAX_TRACES, lambda: self._record(rows, shared))
                self._key, self._trace, self.replays = key, trace, trace is not None
            if self._trace:
                return self._replay(self._trace, leaves), shared
            self._shared = _NOTHING
        return self._fallback(_as_mlx(rows), shared)

    def gather(self, parts: Sequence[Rows]) -> Any:
        if not self.replays:
            return self._fallback.gather([(_as_mlx(tree), rows) for tree, rows in parts])
        with self._replayer.lock:
            return self._gather(parts)

    def _locate(self, shared: Any) -> _Shared:
        """This waits for the card."""
        arrays, structure = flatten(shared)
        signature = structure, *[(array.shape, array.dtype) for array in arrays]
        views = [as_bytes(array) for array in arrays]
        found = zip(arrays, self._pool.addresses(views), strict=True)
        addresses = [0 if array.dtype == TICKET else address for array, address in found]
        return _Shared(shared, signature, views, addresses)

    def _record(self, rows: Any, shared: Any) -> _Trace | None:
        leaves, _ = flatten(rows, _LEAVES)
        arrays, structure = flatten((rows, shared), _LEAVES)
        slots, structures = slot_count(len(leaves[0])), []
        specs = [((slots, *leaf.shape[1:]), _dtype(leaf)) for leaf in leaves]
        specs += [(array.shape, array.dtype) for array in arrays[len(leaves) :]]

        def graph(*arguments: mx.array) -> list[mx.array]:
            outputs, own_structure = flatten(self.function(*unflatten(structure, arguments))[0])
            structures.append(own_structure)
            return outputs

        try:
            recording = record(graph, specs)
        except UnsupportedError:
            return None
        if not self._replayer.build(recording.programs):
            return None
        used = [each for stage in recording.stages for call in stage for each in call.inputs]
        views = {each: as_bytes(each.constant) for each in used if each.constant is not None}
        constants = dict(zip(views, self._pool.addresses(list(views.values())), strict=True))
        alignment = self._pool.device.alignment
        if any(address % alignment and each.nbytes > 8 for each, address in constants.items()):
            return None  # it is a slice of some array
        pairs = zip(recording.arguments, leaves, strict=False)
        plan = Plan(recording, [buffer for buffer, leaf in pairs if type(leaf) is np.ndarray])
        results = [
            (plan.offsets[each], shape[1:], kind) for each, (shape, kind) in recording.results
        ]
        return _Trace(plan, structures[0], results, constants, list(views.values()))

    def _replay(self, trace: _Trace, leaves: list[Any]) -> Any:
        count, pool, plan = len(leaves[0]), self._pool, trace.plan
        if loose := [n for n, leaf in enumerate(leaves) if type(leaf) is mx.array]:
            gathered = self._gather([([leaves[n] for n in loose], range(count))])
            for n, slots in zip(loose, gathered, strict=True):
                leaves[n] = slots
        lease = pool.lease(plan.nbytes, plan.reports_end)
        memory = lease.memory
        if memory.prepared[0] is not plan:
            memory.prepared = plan, plan.prepare(memory)
        on_host = [leaf for leaf in leaves if type(leaf) is np.ndarray]
        for leaf, staged in zip(on_host, memory.prepared[1], strict=True):
            staged[: leaf.nbytes] = leaf.ravel().view(np.uint8)
            if leaf.nbytes < len(staged):
                staged[leaf.nbytes :] = 0
        addresses = [leaf.address for leaf in leaves if type(leaf) is Slots]
        addresses += self._shared.addresses

        def capture() -> Callable[[], Wait]:
            others = [each for each in plan.recording.arguments if each not in plan.offsets]
            elsewhere = trace.constants | dict(zip(others, addresses, strict=True))
            return pool.device.capture(plan.bind(memory, elsewhere))

        key = plan, memory.address, memory.pinned_address, *addresses
        memory.pending = _cached(self._replayer.graphs, key, MAX_GRAPHS, capture)()
        memory.needs, self._latest = (trace, self._shared), lease
        results = [
            Slots(lease, offset, (count, *shape), dtype, reported=not shape)
            for offset, shape, dtype in trace.results
        ]
        return unflatten(trace.structure, results)

    def _gather(self, parts: Sequence[Rows]) -> Any:
        """All in one launch. Spare slots are zeroed."""
        leaves, structure = flatten(parts[0][0], _LEAVES)
        row_bytes = np.array([math.prod(leaf.shape[1:]) * _dtype(leaf).size for leaf in leaves])
        count = sum(len(rows) for _, rows in parts)
        sizes = aligned(row_bytes * slot_count(count))
        offsets = np.cumsum(sizes) - sizes
        views: list[Any] = []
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
        memory.prepared, memory.needs = (None, []), views
        copy = copy_call(memory.pinned_address, lengths.size, int(lengths.max()))
        key, capture = (copy[0], *copy[1]), self._pool.device.capture
        graph = _cached(self._replayer.graphs, key, MAX_GRAPHS, lambda: capture([[copy]]))
        memory.pending = graph()
        gathered = [
            Slots(lease, offset, (count, *leaf.shape[1:]), _dtype(leaf))
            for leaf, offset in zip(leaves, offsets.tolist(), strict=True)
        ]
        return unflatten(structure, gathered)

    def _starts(self, leaves: Sequence[Any], views: list[Any]) -> NDArray[np.int64]:
        """Each leaf's address. It lasts as long as the leaf, and what is added to `views`."""
        readable = [*map(self._readable, leaves)]
        views += [each for each in readable if type(each) is not Slots]
        found = iter(self._pool.addresses([each for each in readable if type(each) is mx.array]))

        def address(leaf: Any) -> int:
            if type(leaf) is mx.array:
                return next(found)
            return int(leaf.address if type(leaf) is Slots else leaf.ctypes.data)

        return np.array([*map(address, readable)])

    def _readable(self, leaf: Any) -> Any:
        """Where a kernel can read it. To find an MLX array's address is to wait for the card."""
        device = self._pool.device
        if type(leaf) is np.ndarray and leaf.nbytes <= PAGE:
            pinned = device.pin(PAGE)
            pinned[: leaf.nbytes] = leaf.ravel().view(np.uint8)
            return pinned
        if type(leaf) is np.ndarray:
            leaf = device.uploader(leaf, _dtype(leaf))
        return leaf if type(leaf) is Slots else as_bytes(leaf)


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
    if key in cache:
        cache.move_to_end(key)
    else:
        cache[key] = make()
        if len(cache) > limit:
            cache.popitem(last=False)
    return cache[key]
