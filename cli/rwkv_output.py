"""What `runner rwkv` prints, in each format."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.cli import terminal

if TYPE_CHECKING:
    from runner import Generation, Rwkv, Score, Token


@dataclass(frozen=True)
class Printer:
    model: "Rwkv"
    format: str
    quiet: bool

    def stream(self, generation: "Generation") -> None:
        """Run a generation, printing as it goes."""
        try:
            for token in generation:
                if self.format == "jsonl":
                    terminal.emit_json(_token_record(token))
                elif self.format == "text" and token.logprob is not None:
                    terminal.emit(_token_line(token))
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
        elif self.format == "text" and sys.stdout.isatty() and _ends_midline(generation):
            terminal.emit("\n")  # for the shell's prompt; a pipe gets the continuation alone
        timings = generation.timings
        rates = [
            f"{count} {kind} at {count / max(timings[key], 1e-9):,.1f} tokens/s"
            for kind, count, key in (
                ("read", generation.prompt_tokens - generation.cached_tokens - 1, "prefill_s"),
                ("written", len(generation.tokens), "decode_s"),
            )
            if count > 0
        ]
        where = f"{self.model.backend}, {self.model.precision}"
        terminal.note(f"[{'; '.join([*rates, where])}]", self.quiet)
        seconds = timings["prefill_s"] + timings["decode_s"]
        terminal.suggest_int8(self.model.backend, self.model.precision, seconds, self.quiet)

    def record(self, generation: "Generation") -> dict[str, Any]:
        reasoning = generation.reasoning
        return {
            "text": generation.text,
            "tokens": generation.tokens,
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": generation.cached_tokens,
            "finish_reason": generation.finish_reason,
            "seed": generation.seed,
            **({"reasoning": reasoning, "content": generation.content} if reasoning else {}),
            **_logprobs_record(generation.logprobs),
            **self._origin(),
            "timings": generation.timings,
        }

    def score(self, score: "Score") -> None:
        if self.format == "text":
            terminal.emit("".join(map(_token_line, score.logprobs)))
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
        totals = {name: getattr(score, name) for name in names}
        return totals | _logprobs_record(score.logprobs) | self._origin()

    def _origin(self) -> dict[str, str]:
        return {name: getattr(self.model, name) for name in ("model", "backend", "precision")}


def is_shaped(settings: Mapping[str, Any]) -> bool:
    return settings.get("json_schema") is not None or settings.get("grammar") is not None


def warn_if_cut(generation: "Generation", where: str = "") -> None:
    """For one with a schema or a grammar, which a cut text does not fit."""
    if generation.finish_reason == "length":
        terminal.warn(f"{where}the output was cut short by the token limit (-n) or a stop string")


def _ends_midline(generation: "Generation") -> bool:
    return generation.text[-1:] not in "\n" and not generation.logprobs


def _token_record(token: "Token") -> dict[str, Any]:
    record: dict[str, Any] = {"token": token.id, "text": token.text}
    if token.logprob is not None:
        others = [{"token": t.id, "text": t.text, "logprob": t.logprob} for t in token.top_logprobs]
        record |= {"logprob": token.logprob, "top_logprobs": others}
    return record


def _logprobs_record(tokens: Sequence["Token"]) -> dict[str, Any]:
    return {"logprobs": [_token_record(token) for token in tokens]} if tokens else {}


def _token_line(token: "Token") -> str:
    """Columns for `cut`: the token, then each alternative, as a quoted text and its number."""
    cells = (
        f"{json.dumps(each.text, ensure_ascii=False)}\t{each.logprob:.4f}"
        for each in (token, *token.top_logprobs)
    )
    return "\t".join(cells) + "\n"
