"""Measure Whisper's error rates on recordings with known transcripts.

    pip install jiwer whisper-normalizer
    python scripts/error_rates.py MANIFEST --model tiny --model base

The manifest is JSON Lines. Each line has `file` (relative to the manifest), `text`, `language` and
`set`. A set's rate is its total errors over its total words, after OpenAI's text normalisers. The
language may be `mixed`. A set with no text counts the words written, and is left out of `pooled`.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

BY_CHARACTER = {"ja", "lo", "my", "th", "yue", "zh"}  # scripts with no spaces


class Score(NamedTuple):
    errors: int  # substitutions, deletions and insertions
    length: int  # of the truth, in words or characters

    @property
    def rate(self) -> float:
        return self.errors / self.length


def score(truths: Iterable[str], transcripts: Iterable[str], language: str = "en") -> Score:
    """Transcripts against their truths, pair by pair."""
    normalise = EnglishTextNormalizer() if language == "en" else BasicTextNormalizer()

    def units(text: str) -> str:
        words = normalise(text).split()
        return " ".join("".join(words) if language in BY_CHARACTER else words)

    wanted, given = list(map(units, truths)), list(map(units, transcripts))
    if not any(wanted):
        return Score(len(" ".join(given).split()), 0)
    found = jiwer.process_words(wanted, given)
    wrong = found.substitutions + found.deletions
    return Score(wrong + found.insertions, wrong + found.hits)


def read_manifest(path: Path) -> Mapping[tuple[str, str], Sequence[dict[str, Any]]]:
    """Entries by set and language, each with its `path`."""
    groups = defaultdict(list)
    for line in filter(str.strip, path.read_text(encoding="utf-8").splitlines()):
        entry = json.loads(line)
        entry["path"] = path.parent / entry["file"]
        groups[entry["set"], entry["language"]].append(entry)
    return groups


def report(model: str, precision: str, name: str, language: str, found: Score) -> None:
    rate = f"{found.rate:.2%}" if found.length else ""
    print(
        "|", " | ".join(map(str, (model, precision, name, language, *found, rate))), "|", flush=True
    )


def main() -> None:
    import runner  # here, so that a peer's environment can import `score` without it

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model", action="append", help="repeatable; default: base")
    parser.add_argument("--set", action="append", help="repeatable; default: all")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--beam-size", type=int)
    parser.add_argument("--no-vad", dest="vad", action="store_false")
    parser.add_argument("--no-fallback", dest="fallback", action="store_false")
    parser.add_argument("--detect-language", action="store_true", help="ignore the manifest's")
    asked = parser.parse_args()

    print("| Model | Precision | Set | Language | Errors | Of | Rate |")
    print("| --- | --- | --- | --- | ---: | ---: | ---: |")
    for model in asked.model or ["base"]:
        whisper = runner.load_whisper(model, backend=asked.backend, precision=asked.precision)
        scores = {}
        for (name, language), entries in read_manifest(asked.manifest).items():
            if asked.set and name not in asked.set:
                continue
            transcriptions = (
                whisper.transcribe(
                    entry["path"],
                    language=None if asked.detect_language or language == "mixed" else language,
                    vad=asked.vad,
                    fallback=asked.fallback,
                    beam_size=asked.beam_size,
                )
                for entry in entries
            )
            texts = ["".join(segment.text for segment in each) for each in transcriptions]
            scores[name, language] = score([entry["text"] for entry in entries], texts, language)
            report(model, whisper.precision, name, language, scores[name, language])
        spoken = [found for found in scores.values() if found.length]
        if len(spoken) > 1:
            report(
                model, whisper.precision, "pooled", "", Score(*map(sum, zip(*spoken, strict=True)))
            )


if __name__ == "__main__":
    main()
