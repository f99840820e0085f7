"""Sketches every module's output, by standing between the modules and their backend.

The models know nothing of it, so it costs nothing when it is off. The kernels are the backend's
own fused ones: only the compiling of whole graphs is bypassed, since that hides their outputs.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.backends.types import Graph
from runner.compare.sketch import Sketch, Sketcher
from runner.models.layers import Layer

STAGES = ("prefill", "decode")  # many positions at once, Whisper's encoder too; and one token

# These return their output, then a state. A state's layout is the backend's own, and a fault in
# it shows in the same module's next output.
_STATEFUL = ("cached_attention", "token_shift", "wkv4", "wkv6", "wkv7")
OPERATIONS = ("embed", "linear", "linears", "conv1d", "layer_norm", "attention", *_STATEFUL)


class Site(NamedTuple):
    stage: str
    module: str  # its path, such as blocks.7.att.value
    operation: str  # the backend's; numbered from a module's second use of it in one pass


class Tracer:
    """Make it before the network, so that it sees the graphs being compiled."""

    def __init__(self, backend: Backend) -> None:
        self.stage = STAGES[0]
        self.raised: Site | None = None  # where an operation last failed
        self.compiles = False  # if not, a traced run is the very run that users get
        self.spent_s = 0.0  # on sketching
        self._backend = backend
        self._on = False
        self._owners: dict[int, str] = {}  # a projection's id: its module's path
        self._uses: Counter[tuple[str, str]] = Counter()
        self._sketchers: defaultdict[Site, Sketcher] = defaultdict(Sketcher)
        backend.compile = partial(self._compile, backend.compile)  # type: ignore[method-assign, assignment]

    @contextmanager
    def tracing(self, network: Layer) -> Iterator[None]:
        modules = network.named_modules()  # type: ignore[no-untyped-call]
        for path, module in modules:
            module.backend = _Tap(self._backend, partial(self._call, path))
            if "projection" in module:
                self._owners[id(module.projection)] = path
        self._on = True
        self._uses.clear()
        try:
            yield
        finally:
            self._on = False
            for _, module in modules:
                module.backend = self._backend

    def add(self, module: str, operation: str, outputs: Sequence[Any]) -> None:
        """Outputs are equally long sequences, and are sketched side by side."""
        with self._backend.active():
            parts = [x.astype(mx.float32) if isinstance(x, mx.array) else x for x in outputs]
        values = np.concatenate(parts, axis=-1) if len(parts) > 1 else np.asarray(parts[0])
        self._uses[module, operation] += 1
        if (use := self._uses[module, operation]) > 1:
            operation = f"{operation} {use}"
        site = Site(self.stage, module, operation)
        began = time.perf_counter()
        self._sketchers[site].add(values.reshape(-1, values.shape[-1]))
        self.spent_s += time.perf_counter() - began

    def sketches(self) -> dict[Site, Sketch]:
        """In the order of running, in which no module's error can reach an earlier one."""
        sites = sorted(self._sketchers, key=lambda site: STAGES.index(site.stage))
        return {site: self._sketchers[site].sketch() for site in sites}

    def _compile(self, compile_graph: Callable[[Graph], Graph], graph: Graph) -> Graph:
        compiled = compile_graph(graph)
        self.compiles |= compiled is not graph

        def run(*arrays: mx.array) -> Sequence[mx.array]:
            if not self._on:
                return compiled(*arrays)
            self._uses.clear()
            return graph(*arrays)

        return run

    def _call(self, path: str, operation: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = getattr(self._backend, operation)(*arguments, **keywords)
            if operation == "linears":
                for projection, output in zip(arguments[1], result, strict=True):
                    self.add(self._owners[id(projection)], "linear", [output])
            else:
                output = result[0] if operation in _STATEFUL else result
                self.add(path, operation, output if isinstance(output, list) else [output])
        except Exception:
            # Grouped layers fail together, so it is put down to the module that holds them.
            holder = path.rpartition(".")[0] if operation == "linears" else path
            self.raised = Site(self.stage, holder, operation)
            raise
        return result


class _Tap:
    """What one module has for a backend while it is traced."""

    def __init__(self, backend: Backend, call: Callable[..., Any]) -> None:
        self._backend, self._call = backend, call

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if name in OPERATIONS else getattr(self._backend, name)
