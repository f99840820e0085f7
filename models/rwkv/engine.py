"""Decodes rows together. They join and leave between steps, and each gets its answer alone.

A row reads all but the last token of its prompt by itself, in pieces. That last token is its
first input to the batch, so rows that join need no other treatment than rows that stay.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from runner.errors import BackendError
from runner.models.picking import runs
from runner.models.rwkv.network import RwkvNetwork, State
from runner.models.rwkv.row import Row
from runner.models.rwkv.sampling import Sampler
from runner.models.rwkv.state import RwkvState
from runner.models.rwkv.tokenizer import Tokenizer

NOT_FINITE = (
    "the model's logits are not finite\n"
    "Try --precision float32; if that fails too, the checkpoint is damaged."
)


def starting_state(network: RwkvNetwork, start: RwkvState | None) -> State:
    return [mx.array(array[None]) for array in start._arrays] if start else network.new_state()


@dataclass(eq=False)
class _Reader:
    """A row that is reading its prompt."""

    row: Row
    state: State
    read: int = 0

    @property
    def left(self) -> int:
        return max(len(self.row.unread) - 1 - self.read, 0)


@dataclass
class _Step:
    """One token for each row, perhaps still being computed."""

    rows: list[Row]
    sampler: Sampler
    state: State
    ids: Any
    sums: Any

    def deliver(self) -> None:
        for row, token, total in zip(self.rows, self.ids.tolist(), self.sums.tolist(), strict=True):
            if not math.isfinite(total):
                row.finish("error", BackendError(NOT_FINITE))
            elif not row.done:
                row.accept(token, self.state)


class Engine:
    def __init__(self, network: RwkvNetwork, tokenizer: Tokenizer, capacity: int = 1) -> None:
        self.capacity = capacity
        self._network = network
        self._backend = network.backend
        self._piece = network.backend.prefill_chunk_size
        self._countable = np.ones(network.vocabulary, np.float32)
        self._countable[tokenizer.spared] = 0
        self._rows: list[Row] = []
        self._waiting: deque[Row] = deque()
        self._reading: deque[_Reader] = deque()
        self._latest: _Step | None = None

    def __len__(self) -> int:
        """Rows that are not finished."""
        return sum(not row.done for row in self._rows)

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._waiting.append(row)

    def step(self) -> None:
        """Read about one piece of the prompts, then give each row that is past its own a token.

        A failure ends the rows that were running, each with the error.
        """
        try:
            with self._backend.active():
                self._advance()
        except Exception as error:
            for row in self._rows:
                if row.times:
                    row.finish("error", error)
        except BaseException:  # Ctrl-C: half a step cannot be resumed
            for row in self._rows:
                row.finish("cancelled")
            raise
        self._rows = [row for row in self._rows if not row.done]
        if not self._rows:
            self._latest = None
            self._waiting.clear()
            self._reading.clear()

    def _advance(self) -> None:
        # When running ahead, the previous step's tokens are read only once this one is queued.
        previous, ahead = self._latest, self._backend.runs_ahead
        staying = [
            index
            for index, row in enumerate(previous.rows if previous else ())
            if not row.done and len(row.tokens) + ahead < row.options.max_tokens
        ]
        joining = self._read_prompts(len(staying)) if self._waiting or self._reading else []
        self._latest = self._launch(staying, joining) if staying or joining else None
        if ready := previous if ahead else self._latest:
            ready.deliver()

    def _read_prompts(self, decoding: int) -> list[_Reader]:
        """Readers take turns, so a long prompt holds up neither short ones nor the batch."""
        while self._waiting and decoding + len(self._reading) < self.capacity:
            if not (row := self._waiting.popleft()).done:
                row.times.append(time.perf_counter())
                self._reading.append(_Reader(row, starting_state(self._network, row.start)))
        budget, joining = self._piece, []
        for _ in range(len(self._reading)):
            reader = self._reading.popleft()
            row, count = reader.row, min(reader.left, self._piece)
            if count:
                ids = np.array([row.unread[reader.read : reader.read + count]])
                _, reader.state = self._network(ids, reader.state)
                mx.eval(reader.state)
                reader.read += count
            if reader.left:
                self._reading.append(reader)
            elif not row.done:
                row.times.append(time.perf_counter())
                row.remember(reader.state)
                if row.options.max_tokens:
                    joining.append(reader)
                else:
                    row.finish("length")
            if (budget := budget - count) <= 0:
                break
        return joining

    def _launch(self, staying: list[int], joining: list[_Reader]) -> _Step:
        last = self._latest
        if last and not joining and len(staying) == len(last.rows):
            rows, sampler, state, ids = last.rows, last.sampler, last.state, last.ids
        else:
            rows, state, ids = self._regroup(staying, joining)
            sampler = Sampler(self._backend.xp, [row.sampler for row in rows], self._countable)
        features, state = self._network(ids[:, None], state, sampled=True)
        logits = self._network.logits(features)
        if self._backend.runs_ahead:
            ids, sums = sampler(self._backend.for_sampling(logits)[:, 0])
            mx.async_eval(ids, sums, state, sampler.carried)  # type: ignore[no-untyped-call]
        else:
            mx.eval(logits, state)
            ids, sums = sampler(self._backend.for_sampling(logits)[:, 0])
        return _Step(rows, sampler, state, ids, sums)

    def _regroup(self, staying: list[int], joining: list[_Reader]) -> tuple[list[Row], State, Any]:
        """The rows of the next step, their state, and their input ids."""
        xp, rows, ids = self._backend.xp, [], []
        states: list[State] = []
        if staying and (last := self._latest):
            last.sampler.release(staying)
            for run in runs(staying):  # slices, so that the state is copied once, below
                rows += last.rows[run]
                states.append([part[run] for part in last.state])
                ids.append(last.ids[run].astype(xp.int32))
        for reader in joining:
            rows.append(reader.row)
            states.append(reader.state)
            ids.append(xp.array(reader.row.unread[-1:], xp.int32))
        state = [mx.concatenate(list(parts)) for parts in zip(*states, strict=True)]
        return rows, state, xp.concatenate(ids)
