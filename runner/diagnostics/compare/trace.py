"""Sketches every module's output, in a copy of the network whose modules call through a tap.

The network that users run is untouched. The kernels are the backend's own: only the compiling of
whole graphs and the fusions are bypassed, since those hide their outputs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.backends.step import Step, StepFunction
from runner.backends.types import Matrix
from runner.diagnostics.compare.sketch import Sketch, Sketcher
from runner.models.layers import LayerNorm, SomeLayer

STAGES = ("prefill", "decode")  # many positions at once, Whisper's encoder too; and one token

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


class Tracer:
    def __init__(self, backend: Backend) -> None:
        self.stage: Callable[[], str] = lambda: STAGES[0]
        self.raised: Site | None = None  # where an operation last failed
        # If not, a traced run is the very run that users get.
        self.compiles = backend.compile(mx.negative) is not mx.negative
        self._backend = backend
        self._owners: dict[Matrix, str] = {}  # the path of the module that holds each
        self._norms: dict[int, str] = {}  # the same for a layer norm, by its weight's identity
        self._uses: Counter[tuple[str, str]] = Counter()
        self._sketchers: defaultdict[Site, Sketcher] = defaultdict(Sketcher)

    def traced(self, network: SomeLayer) -> SomeLayer:
        for path, module in network.named_modules():  # type: ignore[no-untyped-call]
            if "projection" in module:
                self._owners[module.projection.matrix] = path
            elif isinstance(module, LayerNorm) and module.weight is not None:
                self._norms[id(module.weight)] = path
        return network.rebound(lambda path: cast(Backend, _Tap(self._backend, self, path)))

    def begin_pass(self) -> None:
        self._uses.clear()

    def add(self, module: str, operation: str, outputs: Sequence[Any], stage: str = "") -> None:
        """Outputs are equally long sequences, and are sketched side by side."""
        with self._backend.active():
            parts = [x.astype(mx.float32) if isinstance(x, mx.array) else x for x in outputs]
        values = np.concatenate(parts, axis=-1) if len(parts) > 1 else np.asarray(parts[0])
        self._uses[module, operation] += 1
        if (use := self._uses[module, operation]) > 1:
            operation = f"{operation} {use}"
        site = Site(stage or self.stage(), module, operation)
        self._sketchers[site].add(values.reshape(-1, values.shape[-1]))

    def sketches(self) -> dict[Site, Sketch]:
        """In the order of running, in which no module's error can reach an earlier one."""
        sites = sorted(self._sketchers, key=lambda site: STAGES.index(site.stage))
        return {site: self._sketchers[site].sketch() for site in sites}

    def call(self, path: str, operation: str, *arguments: Any, **keywords: Any) -> Any:
        if operation == "layer_norm":  # a fusion calls it from the module that holds the norm
            path = self._norms.get(id(arguments[1]), path)
        elif operation == "linear":
            path = self._owners[arguments[1].matrix]
        try:
            result = getattr(self._backend, operation)(*arguments, **keywords)
            if operation == "linears":
                for projection, output in zip(arguments[1], result, strict=True):
                    self.add(self._owners[projection.matrix], "linear", [output])
            else:
                output = result[0] if operation in _STATEFUL else result
                name = "linear" if operation == "sparse_linear" else operation
                self.add(path, name, output if isinstance(output, list) else [output])
        except Exception:
            # Grouped layers fail together, so it is put down to the module that holds them.
            holder = path.rpartition(".")[0] if operation == "linears" else path
            self.raised = Site(self.stage(), holder, operation)
            raise
        return result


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
