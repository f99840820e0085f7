"""`runner rwkv --batch`: a result for each line, in order. A bad line fails alone."""

from collections import deque
from collections.abc import Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from runner.cli import prompts, terminal
from runner.cli.rwkv_output import Output
from runner.errors import InputError, RunnerError

if TYPE_CHECKING:
    from runner import Generation, Rwkv


class Batch:
    def __init__(self, model: "Rwkv", output: Output, name: str, settings: dict[str, Any]) -> None:
        self.model, self.output, self.name, self.settings = model, output, name, settings
        self.failed = False
        self.printed = 0
        self.ignored: set[str] = set()  # fields that are no option, such as a data set's own

    def run(self, text: str, chat: bool, size: int) -> int:
        """The exit code."""
        labels: deque[dict[str, Any]] = deque()

        def generations() -> Iterator["Generation"]:
            start = self.model.chat if chat else self.model.generate
            for label, prompt, own in self._requests(text):
                try:
                    if chat and not isinstance(prompt, str):
                        raise InputError("with --chat, the prompt must be text")
                    generation = start(prompt, **self.settings | own)
                except RunnerError as error:
                    self._fail(label, error)
                else:
                    labels.append(label)
                    yield generation

        for generation in self.model.batch(generations(), size):
            label = labels.popleft()
            try:
                continuation = generation.read()
            except RunnerError as error:
                self._fail(label, error)
            else:
                self._print(label | self.output.record(generation), continuation)
        return self._end()

    def score(self, text: str) -> int:
        for label, prompt, _ in self._requests(text):
            try:
                score = self.model.score(prompt, state=self.settings["state"])
            except RunnerError as error:
                self._fail(label, error)
            else:
                self._print(label | self.output.score_record(score), f"{score.perplexity:.4f}")
        return self._end()

    def _requests(self, text: str) -> Iterator[tuple[dict[str, Any], Any, dict[str, Any]]]:
        """Each good line's label, prompt and own options."""
        if (first := text.lstrip()[:1]) in ("", "["):
            problem = "is one JSON array; `jq -c .[]` makes lines of it" if first else "is empty"
            raise InputError(f"{self.name} {problem}")
        known = self.settings.keys() - {"state"}
        for number, line in prompts.batch_lines(text):
            label: dict[str, Any] = {"line": number}
            try:
                request = prompts.parse_request(line)
                prompt = request.pop("prompt")
                if "id" in request:
                    label["id"] = request.pop("id")
                for name in sorted(request.keys() - known - self.ignored):
                    if meant := get_close_matches(name, known, 1, 0.8):
                        raise InputError(f"unknown field {name!r}; did you mean {meant[0]!r}?")
                    terminal.warn(f"{self.name}, line {number}: ignoring the field {name!r}")
                    self.ignored.add(name)
            except InputError as error:
                self._fail(label, error)
            else:
                yield (
                    label,
                    prompt,
                    {k: v for k, v in request.items() if k in known and v is not None},
                )

    def _print(self, record: dict[str, Any], text: str) -> None:
        if self.output.format == "text":
            terminal.emit(text + "\n")
        else:
            if self.output.format == "json":  # one array, written as its items are made
                terminal.emit("," if self.printed else "[")
            terminal.emit_json(record)
        self.printed += 1

    def _end(self) -> int:
        if self.output.format == "json":
            terminal.emit("]\n" if self.printed else "[]\n")
        return int(self.failed)

    def _fail(self, label: dict[str, Any], error: RunnerError) -> None:
        self.failed = True
        terminal.report(InputError(f"{self.name}, line {label['line']}: {error}"))
