"""Measure Whisper's error rates on recordings with known transcripts.

    pip install jiwer whisper-normalizer
    python scripts/error_rates.py MANIFEST --model tiny --model base

The manifest is JSON Lines. Each line has `file` (relative to the manifest), `text`, `language` and
`set`. A set's rate is its total errors over its total words, after OpenAI's text normalisers.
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

    found = jiwer.process_words(list(map(units, truths)), list(map(units, transcripts)))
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
        for (name, language), entries in read_manifest(asked.manifest).items():
            if asked.set and name not in asked.set:
                continue
            transcriptions = (
                whisper.transcribe(
                    entry["path"],
                    language=None if asked.detect_language else language,
                    vad=asked.vad,
                    fallback=asked.fallback,
                    beam_size=asked.beam_size,
                )
                for entry in entries
            )
            texts = ["".join(segment.text for segment in each) for each in transcriptions]
            found = score([entry["text"] for entry in entries], texts, language)
            cells = model, whisper.precision, name, language, *found, f"{found.rate:.2%}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
