"""Shows every module's output to an observer, in a copy of the network that calls through a tap.

The network that users run is untouched. The kernels are the backend's own: only the compiling of
whole graphs and the fusions are bypassed, since those hide their outputs.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.backends.step import Step, StepFunction
from runner.backends.types import Matrix, Projection
from runner.diagnostics.compare.sketch import Floats
from runner.models.layers import LayerNorm, SomeLayer

STAGES = ("prefill", "decode")  # many positions at once, Whisper's encoder too; and one token

# Outputs, and values in them, that may wait on a GPU to be read together.
_MAX_HELD, _MAX_HELD_VALUES = 256, 1 << 20

# These return their output, then a state. A state's layout is the backend's own, and a fault in
# it shows in the same module's next output.
_STATEFUL = ("cached_attention", "token_shift", "wkv4", "wkv6", "wkv7")
_FUSIONS = ("normed_linears", "feed_forward", "shifted_linears", "low_rank_wkv7")
OPERATIONS = (
    "embed",
    "linear",
    "sparse_linear",
    "linears",
    "conv1d",
    "layer_norm",
    "attention",
    *_STATEFUL,
)


class Site(NamedTuple):
    stage: str
    module: str  # its path, such as blocks.7.att.value
    operation: str  # the backend's; numbered from a module's second use of it in one pass


class ModuleOutput(NamedTuple):
    values: Floats  # (batch, time, width); several outputs are side by side
    added: Any  # the part of them that the module only added on: a residual and a bias, or 0
    quantized: bool = False  # whether int8 and int4 may round it further
    cases: Sequence[str] = ()  # each row's, or one for them all


class _Unread(NamedTuple):
    """A `ModuleOutput` that is still on the device."""

    site: Site
    outputs: Sequence[mx.array]
    added: Sequence[mx.array]
    quantized: bool
    cases: Sequence[str]


# Returns other values to go on with, or None.
Observer = Callable[[Site, ModuleOutput], Floats | None]


class Tracer:
    def __init__(self, backend: Backend, observe: Observer) -> None:
        self.observe = observe
        # These two are of the network's latest call.
        self.stage: Callable[[], str] = lambda: STAGES[0]
        self.cases: Callable[[], Sequence[str]] = lambda: ()
        self.raised: Site | None = None  # where an operation last failed
        # If not, a traced run is the very run that users get.
        self.compiles = backend.compile(mx.negative) is not mx.negative
        self._backend = backend
        self._owners: dict[Matrix, str] = {}  # the path of the module that holds each
        self._exact: set[Matrix] = set()  # those that are never quantised
        self._norms: dict[int, str] = {}  # the same for a layer norm, by its weight's identity
        self._uses: Counter[tuple[str, str]] = Counter()
        self._held: list[_Unread] | None = None  # see `in_bulk`
        self._held_values = 0

    def traced(self, network: SomeLayer) -> SomeLayer:
        for path, module in network.named_modules():  # type: ignore[no-untyped-call]
            if "projection" in module:
                self._owners[module.projection.matrix] = path
                if getattr(module, "exact", True):
                    self._exact.add(module.projection.matrix)
            elif isinstance(module, LayerNorm) and module.weight is not None:
                self._norms[id(module.weight)] = path
        return network.rebound(lambda path: cast(Backend, _Tap(self._backend, self, path)))

    def begin_pass(self) -> None:
        self._uses.clear()

    @contextmanager
    def in_bulk(self) -> Iterator[None]:
        """For an observer that changes nothing: a GPU is waited for once for many outputs."""
        if self._backend.runs_ahead:
            self._held, self._held_values = [], 0
        try:
            yield
            self._show_held()
        finally:
            self._held = None

    def call(self, path: str, operation: str, *arguments: Any, **keywords: Any) -> Any:
        # A fusion calls these from the module that holds them.
        if operation == "layer_norm":
            path = self._norms.get(id(arguments[1]), path)
        elif operation == "linear":
            path = self._owners[arguments[1].matrix]
        try:
            result = getattr(self._backend, operation)(*arguments, **keywords)
            if operation == "linears":
                pairs = zip(arguments[1], result, strict=True)
                return [self._show_linear(y, projection) for projection, y in pairs]
            if operation in ("linear", "sparse_linear"):
                return self._show_linear(result, *arguments[1:], **keywords)
            output = result[0] if operation in _STATEFUL else result
            several = isinstance(output, list)
            shown = self._show(
                path, operation, output if several else [output], [], operation == "attention"
            )
            output = shown if several else shown[0]
            return (output, *result[1:]) if operation in _STATEFUL else output
        except Exception:
            # Grouped layers fail together, so it is put down to the module that holds them.
            holder = path.rpartition(".")[0] if operation == "linears" else path
            self.raised = Site(self.stage(), holder, operation)
            raise

    def _show_linear(
        self,
        y: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        bias = projection.bias if gate is None and projection.activation == "none" else None
        added = [part for part in (bias, residual) if part is not None]
        quantized = projection.matrix not in self._exact
        return self._show(self._owners[projection.matrix], "linear", [y], added, quantized)[0]

    def _show(
        self,
        module: str,
        operation: str,
        outputs: Sequence[mx.array],
        added: Sequence[mx.array],
        quantized: bool,
    ) -> Sequence[mx.array]:
        self._uses[module, operation] += 1
        # A linear layer's second use is for more windows, which each backend groups in its own way.
        if (use := self._uses[module, operation]) > 1 and operation != "linear":
            operation = f"{operation} {use}"
        site = Site(self.stage(), module, operation)
        unread = _Unread(site, outputs, added, quantized, self.cases())
        if self._held is not None:
            self._held.append(unread)
            self._held_values += sum(output.size for output in outputs)
            if len(self._held) == _MAX_HELD or self._held_values > _MAX_HELD_VALUES:
                self._show_held()
            return outputs
        other = self.observe(*next(self._read([unread])))
        if other is None:
            return outputs
        with self._backend.active():
            pairs = zip(np.split(other, len(outputs), axis=-1), outputs, strict=True)
            return [mx.array(np.ascontiguousarray(new)).astype(old.dtype) for new, old in pairs]

    def _show_held(self) -> None:
        if self._held:
            for each in self._read(self._held):
                self.observe(*each)
            self._held, self._held_values = [], 0

    def _read(self, unread: Sequence[_Unread]) -> Iterator[tuple[Site, ModuleOutput]]:
        arrays = [array for each in unread for array in (*each.outputs, *each.added)]
        # A copy, since CUDA moves an array that the host reads, and graphs hold a bias's address.
        with self._backend.active():
            flat = np.asarray(mx.concatenate([a.astype(mx.float32).flatten() for a in arrays]))
        pieces = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
        read = (piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True))
        for each in unread:
            parts, added = [next(read) for _ in each.outputs], sum(next(read) for _ in each.added)
            values = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
            yield each.site, ModuleOutput(values, added, each.quantized, each.cases)


class _Tap:
    """What one module has for a backend in the traced copy."""

    def __init__(self, backend: Backend, tracer: Tracer, path: str) -> None:
        self._backend, self._tracer, self._path = backend, tracer, path

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            self._tracer.begin_pass()
            return function(*arguments)

        return run

    def compile_step(self, function: StepFunction) -> Step:
        return Backend.compile_step(self._backend, function)

    def __getattr__(self, name: str) -> Any:
        if name in _FUSIONS:  # their plain definitions, whose parts come back through the tap
            return partial(getattr(Backend, name), self)
        if name in OPERATIONS:
            return partial(self._tracer.call, self._path, name)
        return getattr(self._backend, name)
