"""`runner rwkv --batch`: a result for each line, in order. A bad line fails alone."""

import sys
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from runner.cli import prompts, terminal
from runner.cli.rwkv_output import Printer, is_shaped, warn_if_cut
from runner.errors import InputError, RunnerError

if TYPE_CHECKING:
    from runner import Generation, Rwkv


class BatchFile:
    def __init__(self, model: "Rwkv", output: Printer, name: str, settings: dict[str, Any]) -> None:
        self.model, self.output, self.name, self.settings = model, output, name, settings
        self.failed = self.hinted = False
        self.printed = 0

    def run(self, text: str, chat: bool, size: int) -> int:
        """The exit code."""
        labels: deque[tuple[dict[str, Any], bool]] = deque()

        def generations() -> Iterator["Generation"]:
            start: Any = self.model.chat if chat else self.model.generate
            for label, prompt, own in self._requests(text, chat):
                try:
                    generation = start(prompt, **self.settings | own)
                except RunnerError as error:
                    self._fail(label, error)
                else:
                    labels.append((label, is_shaped(self.settings | own)))
                    yield generation

        for generation in self.model.batch(generations(), size):
            label, shaped = labels.popleft()
            try:
                continuation = generation.read()
            except RunnerError as error:
                self._fail(label, error)
            else:
                if shaped:
                    warn_if_cut(generation, f"{self.name}, line {label['line']}: ")
                self._print(label | self.output.record(generation), continuation)
        return self._end()

    def score(self, text: str) -> int:
        for label, prompt, own in self._requests(text):
            try:
                top = own.get("logprobs", self.settings["logprobs"])
                score = self.model.score(prompt, state=self.settings["state"], logprobs=top)
            except RunnerError as error:
                self._fail(label, error)
            else:
                self._print(label | self.output.score_record(score), f"{score.perplexity:.4f}")
        return self._end()

    def _requests(self, text: str, chat: bool = False) -> Iterator[prompts.BatchLine]:
        known = self.settings.keys() - {"state"}
        for request in prompts.batch_requests(text, self.name, known, chat):
            if isinstance(request, InputError):
                self.failed = True
                terminal.report(request)
            else:
                yield request

    def _print(self, record: dict[str, Any], text: str) -> None:
        if self.output.format == "text":
            self._print_text(record, text)
        else:
            if self.output.format == "json":  # one array, written as its items are made
                terminal.emit("," if self.printed else "[")
            terminal.emit_json(record)
        self.printed += 1

    def _print_text(self, record: dict[str, Any], text: str) -> None:
        """A pipe gets the texts alone, in which a reply of several lines cannot be told apart."""
        if sys.stdout.isatty():
            name = f" ({record['id']})" if "id" in record else ""
            text = f"[line {record['line']}{name}] {text}"
        elif not self.hinted and (self.failed or "\n" in text):
            self.hinted = True
            terminal.warn("the output's lines do not match the batch's; --format jsonl labels each")
        terminal.emit(text + "\n")

    def _end(self) -> int:
        if self.output.format == "json":
            terminal.emit("]\n" if self.printed else "[]\n")
        return int(self.failed)

    def _fail(self, label: dict[str, Any], error: RunnerError) -> None:
        self.failed = True
        terminal.report(error, f"{self.name}, line {label['line']}")
