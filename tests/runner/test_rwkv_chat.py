import json
from functools import cache
from pathlib import Path

import pytest

import runner
from runner.models.rwkv.tokenizer import ByteTokenizer, NeoxTokenizer
from runner.text.chat import chat_style
from support.text import (
    chain_model,
    chain_weights,
    prompt_of,
    rwkv_of,
    script,
    tiny_model,
    tiny_weights,
    watch_reads,
    write_model,
)

COLON, USER, BLANK_LINE, HELLO, WORLD = 59, 24281, 261, 36786, 40213
TAG, CLOSE = 35762, 63  # "think" and ">"
TEMPLATE = """\
{{ '<|rwkv_tokenizer_end_of_text|>' }}
{%- for message in messages %}{{ message.role | capitalize + ': ' + message.content + '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant: <think{{ '' if enable_thinking else '>\\n</think>' }}
{%- endif %}"""
QUESTION = [{"role": "user", "content": " Hi\r\n\r\n \nthere "}]


@cache
def talker(version="7"):
    """Replies " Hello world", then goes on to write the user's turn."""
    return chain_model(
        [COLON, HELLO, WORLD, BLANK_LINE, USER, COLON], vocabulary=65536, version=version
    )


@cache
def world_weights():
    return chain_weights([COLON, HELLO, 0], [TAG, CLOSE, WORLD, 0], vocabulary=65536)


def opened(folder, name="model.safetensors", **files):
    folder.mkdir(exist_ok=True)
    for file, content in files.items():
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
    return runner.load_rwkv(write_model(folder / name, world_weights()))


@pytest.mark.parametrize(
    ("name", "ending", "reply"),
    [
        ("rwkv7-g1d-0.1b-20260129.pth", "Assistant: <think></think", "world"),
        ("RWKV-x070-World-0.1B-v2.8.pth", "Assistant:", "Hello"),
        ("mine.pth", "Assistant:", "Hello"),
    ],
)
def test_each_family_has_its_template(name, ending, reply, tmp_path):
    model = opened(tmp_path, name)
    asked = prompt_of(model, QUESTION, system="Be brief.")
    assert asked == f"System: Be brief.\n\nUser: Hi\nthere\n\n{ending}"
    assert model.chat("Hi").read() == reply
    if "World" in name:
        with pytest.raises(runner.UsageError, match="G1"):
            model.chat("Hi", think=True)
    else:
        assert prompt_of(model, "Hi", think=True).endswith("\n\nAssistant: <think")


def test_pile_models_have_ravens_speakers():
    raven = chat_style(4, object.__new__(NeoxTokenizer), {})
    assert raven.prompt(raven.turns(QUESTION), False, "").text == "Bob: Hi\nthere\n\nAlice:"


@pytest.mark.parametrize("stored", ["tokenizer_config.json", "chat_template.jinja", "converted"])
def test_the_checkpoints_own_template_is_used(stored, tmp_path):
    jinja = stored == "chat_template.jinja"
    files = {stored: TEMPLATE} if jinja else {"tokenizer_config.json": {"chat_template": TEMPLATE}}
    model = opened(tmp_path / "a", **files)
    if stored == "converted":
        model = runner.load_rwkv(runner.convert(tmp_path / "a", tmp_path / "b"))
    typed = "<|rwkv_tokenizer_end_of_text|> {{ 1 }}"  # a user's text stays text
    assert prompt_of(model, typed) == f"<0>User: {typed}\n\nAssistant: <think>\n</think>"
    assert prompt_of(model, "Hi", think=True) == "<0>User: Hi\n\nAssistant: <think"
    first = model.chat("Hi")
    first.read()
    assert prompt_of(model, "And?", state=first.state) == (
        "<0>User: Hi\n\nAssistant: <think>\n</think> world\n\nUser: And?\n\n"
        "Assistant: <think>\n</think>"
    )


def test_a_model_cached_without_its_template_still_runs_offline(hub, tmp_path):
    config = json.dumps({"chat_template": TEMPLATE}).encode()
    weights = write_model(tmp_path / "weights")
    hub.publish("acme/rwkv7-g1", {"model.safetensors": weights, "tokenizer_config.json": config})
    assert prompt_of(runner.load_rwkv("acme/rwkv7-g1"), "Hi").endswith("<think>\n</think>")
    next(Path(hub.cache).rglob("tokenizer_config.json")).unlink()
    with pytest.warns(runner.RunnerWarning, match="family"):
        model = runner.load_rwkv("acme/rwkv7-g1", offline=True)
    assert prompt_of(model, "Hi").endswith("<think></think")


def test_a_reply_ends_where_the_template_would_close_it(monkeypatch):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]\n{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    model = rwkv_of(tiny_weights(), chat_template=template)
    script(model, monkeypatch, "Yes.[end]more")
    assert model.chat("Hi").read() == "Yes."


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{{ 'a' * 10000000000 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% if %}",
    ],
)
def test_a_template_that_misbehaves_is_refused_and_leaves_completions_working(template):
    model = rwkv_of(tiny_weights(), chat_template=template)
    with pytest.raises(runner.ModelError, match="chat template"):
        model.chat("Hi")
    assert len(list(model.generate("Hi", max_tokens=2))) == 2


@pytest.mark.parametrize("past", ["Yes.", "Yes.\n", "Yes.\n\n", "Yes.\n\nUser", "Yes.\n\nUser:"])
def test_the_next_turn_completes_whatever_boundary_the_last_reply_wrote(past):
    style = chat_style(7, ByteTokenizer(), {})
    text = style.prompt(style.turns(QUESTION), False, past).text
    assert past + text == "Yes.\n\nUser: Hi\nthere\n\nAssistant:"


def test_a_begun_message_is_continued_with_its_spaces(monkeypatch):
    model = rwkv_of(tiny_weights(), series="g1")
    messages = [*QUESTION, {"role": "assistant", "content": "Once upon"}]
    assert prompt_of(model, messages) == "User: Hi\nthere\n\nAssistant: Once upon"
    script(model, monkeypatch, " a time\n\nUser:")
    assert model.chat(messages).read() == " a time"


def test_a_last_message_from_the_system_is_answered():
    asked = prompt_of(tiny_model(), [*QUESTION, {"role": "system", "content": "Now."}])
    assert asked == "User: Hi\nthere\n\nSystem: Now.\n\nAssistant:"


@pytest.mark.parametrize("version", ["6", "7"])
def test_a_reply_ends_at_the_turn_boundary(version):
    reply = talker(version).chat("Hi")
    assert (reply.read(), reply.finish_reason) == ("Hello world", "stop")


def test_a_g1_reply_may_have_paragraphs():
    model = chain_model([COLON, HELLO, BLANK_LINE, WORLD, 0], vocabulary=65536)
    assert model.chat("Hi").read() == "Hello\n\n world"


@pytest.mark.parametrize("version", ["6", "7"])
def test_a_turn_costs_only_its_own_tokens_and_equals_the_whole_conversation(version, monkeypatch):
    model = talker(version)
    first = model.chat("A long first message. " * 5, system="Be brief.")
    first.read()
    shapes = watch_reads(model, monkeypatch)
    second = model.chat("And?", state=first.state, max_tokens=0)
    second.read()
    assert sum(length for _, length in shapes) <= len(model.encode("\n\nUser: And?\n\nAssistant:"))
    turns = [("user", "A long first message. " * 5), ("assistant", first.text), ("user", "And?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    whole = model.chat(messages, system="Be brief.", max_tokens=0)
    whole.read()
    assert second.state.history.tokens == whole.state.history.tokens


def test_a_thinking_reply_is_shown_with_its_whole_tag():
    assert chain_model(b"k>Hm").chat("Hi", think=True, max_tokens=3).read() == "<think>Hm"
    with pytest.raises(runner.UsageError, match="think"):
        talker("6").chat("Hi", think=True)


def test_chat_applies_its_preset_and_plain_completion_no_penalty():
    model, prompt = tiny_model(), "User: Hi\n\nAssistant:"
    preset = {"top_p": 0.5, "presence_penalty": 2, "frequency_penalty": 0.1, "penalty_decay": 0.99}
    runs = [
        model.chat("Hi", max_tokens=60),
        model.generate(prompt, max_tokens=60, **preset),
        model.chat("Hi", max_tokens=60, presence_penalty=0, frequency_penalty=0),
        model.generate(prompt, max_tokens=60, top_p=0.5),
    ]
    chat, like_chat, bare_chat, plain = (run.tokens for run in model.batch(runs))
    assert chat == like_chat != bare_chat == plain


@pytest.mark.parametrize("messages", [[], [{"role": "robot", "content": "a"}], [{"role": "user"}]])
def test_what_is_not_a_chat_is_refused(messages):
    with pytest.raises(runner.UsageError, match="user"):
        talker().chat(messages)
