import json
import random

import jsonschema
import pytest

import runner
from runner.text.reply import Reply, ReplyForm
from support.text import prompt_of, rwkv_of, script, tiny_model, tiny_weights

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '{"name":"weather","arguments":{"city":"Oslo"}}'
WEATHER = {"name": "weather", "arguments": '{"city":"Oslo"}'}
TIME = {"name": "time", "arguments": "{}"}


def test_tools_calls_and_results_are_written_as_g1_was_trained():
    messages = [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": WEATHER}]},
        {"role": "tool", "content": "3 C"},
    ]
    assert prompt_of(tiny_model(), messages, tools=TOOLS, tool_choice="required") == (
        'System: Tools:\n[\n{"name":"weather","description":"Now","arguments":'
        '{"city":{"enum":["Oslo","Rome"]}}},\n{"name":"time","arguments":{}}\n]\n'
        "Return only a JSON function call.\n\nUser: Oslo?\n\n"
        f"Assistant: ```json\n{CALL}\n```\n\nUser: Function output:\n3 C\n\nAssistant:"
    )
    assert "Tools" not in prompt_of(tiny_model(), "Hi", tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize("backend", ["auto", "runs-ahead"])
@pytest.mark.parametrize(
    ("wish", "content", "calls"),
    [
        (f" ```json\n{CALL}\n```", "", [WEATHER]),
        (CALL, "", [WEATHER]),
        (f'```json\n[{CALL},{{"name":"time","arguments":{{}}}}]', "", [WEATHER, TIME]),
        (" It is cold.\n\nUser:", "It is cold.", []),
        ('```json\n{"nam": 1}\n\nUser:', '```json\n{"nam": 1}', []),
    ],
)
def test_the_model_chooses_between_text_and_calls(backend, wish, content, calls, monkeypatch):
    model = tiny_model(backend)
    script(model, monkeypatch, wish)
    reply = model.chat("Hi", tools=TOOLS)
    reply.read()
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (content, calls, "stop")


@pytest.mark.parametrize("series", ["g1", None])
@pytest.mark.parametrize("choice", ["auto", "required", {"function": {"name": "weather"}}])
def test_a_call_is_held_to_a_listed_tool_and_its_schema(choice, series, monkeypatch):
    model = rwkv_of(tiny_weights(), series=series)
    script(model, monkeypatch, '{"name":"rain","arguments":{"town":5}}')
    reply = model.chat("Hi", tools=TOOLS[:1] if choice == "auto" else TOOLS, tool_choice=choice)
    reply.read()
    assert reply.tool_calls and not reply.content
    for call in reply.tool_calls:
        schema = {"weather": CITY, "time": {"const": {}}}[call["name"]]
        jsonschema.validate(json.loads(call["arguments"]), schema)


def test_beside_a_schema_only_fenced_json_is_a_call(monkeypatch):
    model, schema = tiny_model(), {"const": {"name": "time"}}
    for wish, expected in [
        (" {", ('{"name": "time"}', [])),
        (f" ```json\n{CALL}", ("", [WEATHER])),
    ]:
        with monkeypatch.context() as patch:
            script(model, patch, wish)
            (reply := model.chat("Hi", tools=TOOLS, json_schema=schema)).read()
        assert (reply.content, reply.tool_calls) == expected


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    tags = {"type": "array", "uniqueItems": True}
    tool = {"name": "tag", "parameters": {"properties": {"tags": tags}}}
    with pytest.warns(runner.RunnerWarning, match="uniqueItems"):
        tiny_model().chat("Hi", tools=[tool])
    with pytest.raises(runner.UsageError, match="uniqueItems"):
        tiny_model().chat("Hi", tools=[tool | {"strict": True}])


@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS * 2}, {"tools": [{}]}, {"tool_choice": "required"}, {"tools": "weather"}],
)
def test_bad_tools_are_refused(options):
    with pytest.raises(runner.UsageError, match="tool"):
        tiny_model().chat("Hi", **options)


def test_a_reply_splits_the_same_way_wherever_its_tokens_end():
    arguments = '{"a":"}\\"\\\\","b":{"c":[]}}'
    call = f'{{"name":"f","arguments":{arguments}}}'
    text = f"<think>\nA < b </thin.\n</think>\n\n```json\n[{call},{call}]"
    draw = random.Random(0)
    for _ in range(50):
        reply, cuts = Reply(ReplyForm(True, "any")), sorted(draw.sample(range(len(text)), 40))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            reply.push(text[start:end], final=end is None)
        assert (reply.reasoning, reply.content) == ("A < b </thin.", "")
        assert reply.tool_calls == [{"name": "f", "arguments": arguments}] * 2
