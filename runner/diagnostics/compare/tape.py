"""Judging each module on the reference's own input, so that rounding does not pile up.

The reference writes every output for one short excerpt to a folder. Another backend then holds each
of its own outputs to that, and goes on from the reference's.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.diagnostics.compare.record import digest
from runner.diagnostics.compare.sketch import Floats, least_own_scale
from runner.diagnostics.compare.trace import Output, Site
from runner.errors import OutputError


@dataclass(frozen=True)
class Tape:
    folder: str
    setup: dict[str, Any] | None = None  # of the run that wrote it; None if this one is to

    def path(self, site: Site) -> Path:
        return Path(self.folder, digest(site))

    def write(self, site: Site, output: Output) -> None:
        try:
            with self.path(site).open("ab") as file:
                file.write(np.ascontiguousarray(output.values).data)
        except OSError as error:
            raise OutputError(f"cannot write to {self.folder}: {error.strerror}") from error


class Playback:
    """An observer. A site's rows come in the same order, however a backend cuts them up."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        # Of each site: values so far; and the squares of their errors, of them, and of their own.
        self._sums: defaultdict[Site, Any] = defaultdict(lambda: np.zeros(4))

    def __call__(self, site: Site, output: Output) -> Floats | None:
        if not (path := self._tape.path(site)).exists():
            return None
        values, offset = output.values, 4 * int(self._sums[site][0])
        expected = np.fromfile(path, np.float32, values.size, offset=offset).reshape(values.shape)
        with np.errstate(all="ignore"):
            parts = values - expected, expected, expected - output.added
            self._sums[site] += [values.size, *(np.vdot(part, part) for part in parts)]
        return expected

    def errors(self) -> dict[Site, float]:
        """Each is relative to what the module itself gives, without a residual or a bias."""
        found = {}
        for site, (count, *squares) in self._sums.items():
            error, whole, own = np.sqrt(np.array(squares) / count)
            found[site] = float(np.nan_to_num(error / max(own, least_own_scale(whole)), nan=np.inf))
        return found
