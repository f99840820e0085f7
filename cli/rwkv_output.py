"""What `runner rwkv` prints, in each format."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.cli import terminal

if TYPE_CHECKING:
    from runner import Generation, Rwkv, Score


@dataclass(frozen=True)
class Output:
    model: "Rwkv"
    format: str
    quiet: bool

    def stream(self, generation: "Generation") -> None:
        """Run a generation, printing as it goes."""
        try:
            for token in generation:
                if self.format == "jsonl":
                    terminal.emit_json({"token": token.id, "text": token.text})
                elif self.format == "text" and token.text:
                    terminal.emit(token.text)
        except KeyboardInterrupt:
            generation.close()
            self._end(generation)
            raise
        self._end(generation)

    def _end(self, generation: "Generation") -> None:
        if self.format == "json":
            terminal.emit_json(self.record(generation))
        elif self.format == "text" and sys.stdout.isatty() and generation.text[-1:] not in "\n":
            terminal.emit("\n")  # for the shell's prompt; a pipe gets the continuation alone
        timings = generation.timings
        rates = [
            f"{count} {kind} at {count / max(timings[key], 1e-9):,.1f} tokens/s"
            for kind, count, key in (
                ("read", generation.prompt_tokens - 1, "prefill_s"),
                ("written", len(generation.tokens), "decode_s"),
            )
            if count > 0
        ]
        where = f"{self.model.backend}, {self.model.precision}"
        terminal.note(f"[{'; '.join([*rates, where])}]", self.quiet)

    def record(self, generation: "Generation") -> dict[str, Any]:
        return {
            "text": generation.text,
            "tokens": generation.tokens,
            "prompt_tokens": generation.prompt_tokens,
            "finish_reason": generation.finish_reason,
            **self._origin(),
            "timings": generation.timings,
        }

    def score(self, score: "Score") -> None:
        if self.format == "text":
            terminal.emit(
                f"scored tokens   {score.scored_tokens}\n"
                f"log-likelihood  {score.log_likelihood:.4f}\n"
                f"mean NLL        {score.mean_nll:.6f}\n"
                f"perplexity      {score.perplexity:.4f}\n"
            )
        else:
            terminal.emit_json(self.score_record(score))

    def score_record(self, score: "Score") -> dict[str, Any]:
        names = ("scored_tokens", "log_likelihood", "mean_nll", "perplexity")
        return {name: getattr(score, name) for name in names} | self._origin()

    def _origin(self) -> dict[str, str]:
        return {name: getattr(self.model, name) for name in ("model", "backend", "precision")}
