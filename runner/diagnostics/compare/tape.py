"""Judging each module on the reference's own input, so that rounding does not pile up.

The reference writes every output for one short excerpt to a folder. Another backend then holds each
of its own outputs to that, and goes on from the reference's.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.diagnostics.compare.record import Alone, digest
from runner.diagnostics.compare.sketch import Floats, least_own_scale
from runner.diagnostics.compare.tolerances import tolerance_alone
from runner.diagnostics.compare.trace import ModuleOutput, Site
from runner.errors import OutputError


@dataclass(frozen=True)
class Tape:
    folder: str
    setup: dict[str, Any] | None = None  # of the run that wrote it; None if this one is to

    def path(self, site: Site) -> Path:
        return Path(self.folder, digest(site))

    def write(self, site: Site, output: ModuleOutput) -> None:
        try:
            with self.path(site).open("ab") as file:
                file.write(np.ascontiguousarray(output.values).data)
        except OSError as error:
            raise OutputError(f"cannot write to {self.folder}: {error.strerror}") from error


class Playback:
    """An observer. A site's rows come in the same order, however a backend cuts them up."""

    def __init__(self, tape: Tape, setup: dict[str, Any]) -> None:
        self._tape, self._setups = tape, (tape.setup or {}, setup)
        self._allowed: dict[Site, float] = {}
        self._sums: defaultdict[Site, Any] = defaultdict(lambda: np.zeros(5))

    def __call__(self, site: Site, output: ModuleOutput) -> Floats | None:
        if not (path := self._tape.path(site)).exists():
            return None
        self._allowed[site] = tolerance_alone(*self._setups, site.operation, output.quantized)
        values, offset = output.values, 4 * int(self._sums[site][0])
        expected = np.fromfile(path, np.float32, values.size, offset=offset).reshape(values.shape)
        with np.errstate(all="ignore"):
            error, own = values - expected, expected - output.added
            pairs = (expected, expected), (own, own), (error, error), (error, own)
            self._sums[site] += [values.size, *(np.vdot(*pair) for pair in pairs)]
        return expected

    def errors(self) -> dict[Site, Alone]:
        found = {}
        for site, (count, *sums) in self._sums.items():
            whole, own, squares, along = np.nan_to_num(np.array(sums) / count, nan=np.inf).tolist()
            scale = max(own, least_own_scale(whole**0.5) ** 2)
            found[site] = Alone((squares / scale) ** 0.5, 1 + along / scale, self._allowed[site])
        return found
