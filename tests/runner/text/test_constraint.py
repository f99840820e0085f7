import json
import re
import socket
from datetime import date
from functools import cache

import jsonschema
import pytest

import runner
from support.text import rwkv_of, script, tiny_model, tiny_weights, write_model

TEXT = {"type": "string", "maxLength": 12}
TREE = {"properties": {"kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}}}
CHAIN = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(2000)}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"name": TEXT, "age": {"type": "integer"}},
        "required": ["age"],
    },
    {"enum": ["ja", "nein", "世界🦆", 3, None]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "integer", "minimum": -5, "maximum": 1234},
    {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"anyOf": [{"type": "null"}, {"type": "array", "prefixItems": [TEXT], "items": False}]},
    {"type": "object", **TREE},
    {"$defs": {"a": TEXT}, "type": "object", "additionalProperties": {"$ref": "#/$defs/a"}},
]


@cache
def world_model(backend="auto"):
    return tiny_model(backend, layers=1, vocabulary=65536)


def finished(model, seeds, **options):
    """How many of the generations ended by themselves, each of which must fit its schema."""
    cases = [(schema, seed) for schema in SCHEMAS for seed in range(seeds)]
    runs = (model.generate("JSON: ", json_schema=s, seed=seed, **options) for s, seed in cases)
    count = 0
    for (schema, _), run in zip(cases, model.batch(runs), strict=True):
        if run.finish_reason == "length":
            assert len(run.tokens) == options["max_tokens"]
        else:
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(run.read()), schema, format_checker=checker)
            count += 1
    return count


def test_two_hundred_generations_fit_their_schemas_or_report_the_limit():
    assert finished(runner.load_rwkv("demo"), 20, max_tokens=48) >= 150


@pytest.mark.parametrize("backend", ["auto", "runs-ahead"])
def test_world_tokens_fit_too_on_every_path(backend):
    assert finished(world_model(backend), 1, max_tokens=24, top_k=50) >= 6


def test_a_bpe_that_normalises_or_has_special_tokens_fits_too(tmp_path):
    spellings = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    tokens = ["<|endoftext|>", *spellings, '{"', '":']
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    document = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": tokens[0], "special": True, **flags}],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {
            "type": "BPE",
            "vocab": {t: i for i, t in enumerate(tokens)},
            "merges": ['{ "', '" :'],
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    write_model(tmp_path / "model.safetensors", tiny_weights(layers=1, vocabulary=264))
    model, odd = runner.load_rwkv(tmp_path), "e\u0301 <|endoftext|>"
    assert finished(model, 1, max_tokens=40) >= 6
    assert json.loads(model.generate("a", json_schema={"const": odd}).read()) == odd


@pytest.mark.parametrize("backend", ["auto", "runs-ahead"])
def test_a_batch_may_mix_grammars_and_free_text(backend):
    model = tiny_model(backend)
    cases = [
        {"json_schema": SCHEMAS[2]},
        {},
        {"grammar": 'start: "<" /[a-c]{3}/ ">"'},
        {"top_k": 2},
    ]
    alone = [model.generate("a", max_tokens=30, **case).read() for case in cases]
    runs = [model.generate("a", max_tokens=30, **case) for case in cases]
    assert [run.text for run in model.batch(runs, 3)] == alone
    assert re.fullmatch("<[a-c]{3}>", alone[2])


def test_only_a_text_that_is_cut_short_reports_the_limit():
    model, schema = tiny_model(), {"const": "abc"}
    runs = [{"max_tokens": 5}, {"max_tokens": 4}, {"stop": "b"}]
    ends = [model.generate("a", json_schema=schema, **run) for run in runs]
    assert [(end.read(), end.finish_reason) for end in ends] == [
        ('"abc"', "stop"),
        ('"abc', "length"),
        ('"a', "length"),
    ]


@pytest.mark.parametrize("series", ["g1", "world", None])
def test_a_chat_reply_is_the_grammars_text_exactly(series):
    model = rwkv_of(tiny_weights(), series=series)
    assert model.chat("Hi", grammar=r'start: "  >a\n\nUser: b"').read() == "  >a\n\nUser: b"
    assert model.chat("Hi", json_schema={"const": {"a": 1}}).read() == '{"a": 1}'


def test_reasoning_is_free_and_the_answer_after_it_is_held(monkeypatch):
    model = tiny_model()
    script(model, monkeypatch, ">Hm.\n\nUser: no</think>\nfalse")
    reply = model.chat("Hi", think=True, json_schema={"type": "boolean"})
    reply.read()
    assert (reply.reasoning, reply.content) == ("Hm.\n\nUser: no", "false")


def test_a_begun_message_counts_towards_the_schema():
    def rest(begun):
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
        return tiny_model().chat(messages, json_schema={"const": {"a": 1}}).read()

    assert rest('{"a') == '": 1}'
    with pytest.raises(runner.UsageError, match="begun"):
        rest("Well")


def test_an_object_gets_no_keys_but_its_own_unless_it_needs_them(monkeypatch):
    model, schema = tiny_model(), {"type": "object", "properties": {"a": {"const": 1}}}
    script(model, monkeypatch, '{"a": 1, "b": 2}')
    assert model.generate(json_schema=schema).read() == '{"a": 1}'
    for opening in ({"additionalProperties": True}, {"required": ["a", "b"]}):
        assert model.generate(json_schema=schema | opening).read() == '{"a": 1, "b": 2}'


@pytest.mark.parametrize("text", ["2024-02-29", "2023-02-29", "0000-01-01", "2023-04-31"])
def test_a_date_is_a_real_one(text, monkeypatch):
    script(model := tiny_model(), monkeypatch, f'"{text}"')
    written = json.loads(model.generate(json_schema={"type": "string", "format": "date"}).read())
    assert (str(date.fromisoformat(written)) == text) == (text == "2024-02-29")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#"}}, "cannot be honoured"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too many references"),
        (
            {"grammar": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(5000))},
            "rules",
        ),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": [1]}, "object"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "root ::= other"}, "other"),
        ({"grammar": 'start: "a"', "json_schema": {}}, "not both"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_work(options, cause):
    with pytest.raises(runner.UsageError, match=cause):
        tiny_model().generate("a", **options)


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        ours.setblocking(False)
        for target in (
            f"http://127.0.0.1:{ours.getsockname()[1]}/",
            f"{tmp_path.as_uri()}/other.json",
        ):
            with pytest.raises(runner.UsageError, match="ever fetched"):
                tiny_model().generate("a", json_schema={"$ref": target})
        with pytest.raises(BlockingIOError):
            ours.accept()
