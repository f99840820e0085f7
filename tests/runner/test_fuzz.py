"""Damaged transcripts, scripts, schemas and grammars either work or are refused by name."""

import io
import json
import random
import warnings
from contextlib import suppress

import jsonschema
import pytest

import runner
from runner.speech.script import read_script, time_script
from runner.transcripts import FORMATS
from support import ROOT
from support.fuzz import ROUNDS, damage_bytes, mutated
from support.speech import assert_well_formed
from support.text import tiny_model
from support.transcripts import paced

TRANSCRIPT = (ROOT / "tests/data/releases/0.1.0/transcript.json").read_bytes()
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": {"$ref": "#/$defs/b"}, "maxItems": 2},
        "c": {"anyOf": [{"type": "string", "pattern": "^[a-z]{2}$"}, {"enum": [1, None]}]},
    },
    "required": ["a", "c"],
    "$defs": {"b": {"type": "integer", "minimum": 0, "maximum": 9}},
}
GRAMMARS = 'start: "a" word ("," word)* "."\nword: /[b-d]{1,3}/', 'root ::= "a" [b-d]+ ("," root)?'
SCRIPT = (
    "1\n00:00:01,000 --> 00:00:02,000\n“Then the ship,” he said — sailed on.\n\n夜の海 3½ o’clock!"
)


def fuzz(attempt):
    """Both outcomes must occur, or the damage is missing what it aims at."""
    worked = 0
    for seed in range(ROUNDS):
        with suppress(runner.InputError, runner.UsageError), warnings.catch_warnings():
            warnings.simplefilter("ignore", runner.RunnerWarning)
            attempt(random.Random(seed))
            worked += 1
    assert 0 < worked < ROUNDS


def test_a_damaged_transcript_is_taken_or_refused():
    def attempt(draw):
        as_json = draw.random() < 0.7
        data = mutated(json.loads(TRANSCRIPT), draw) if as_json else damage_bytes(TRANSCRIPT, draw)
        transcript = runner.load_transcript(io.BytesIO(data))
        transcript.render("srt", broadcast=True)
        for name in FORMATS:
            with suppress(runner.UsageError):  # rttm needs speakers
                transcript.render(name)

    fuzz(attempt)


def test_a_damaged_script_is_taken_or_refused():
    heard = [paced("Then the ship he said sailed on.", 0), paced("Three o'clock.", 9)]
    transcript = runner.Transcript(heard, {"language": "en", "duration": 20})

    def attempt(draw):
        start = draw.choice([0, 0, 0, -1])
        text = damage_bytes(SCRIPT[start:].encode(), draw).decode(errors="replace")
        assert_well_formed(time_script(read_script(text), transcript).segments, 20)

    fuzz(attempt)


@pytest.fixture(scope="module")
def model():
    return tiny_model(layers=1)


def test_a_damaged_schema_is_taken_or_refused(model):
    def attempt(draw):
        schema = mutated(SCHEMA, draw).decode()
        generation = model.generate("a", json_schema=schema, max_tokens=40)
        text = generation.read()
        if generation.finish_reason == "stop":
            with suppress(jsonschema.SchemaError):
                jsonschema.validate(json.loads(text), json.loads(schema))

    fuzz(attempt)


def test_a_damaged_grammar_is_taken_or_refused(model):
    def attempt(draw):
        grammar = damage_bytes(draw.choice(GRAMMARS).encode(), draw).decode(errors="replace")
        model.generate("a", grammar=grammar, max_tokens=8).read()

    fuzz(attempt)
