from functools import cache

import pytest

import runner
from runner.models.rwkv.tokenizer import ByteTokenizer, NeoxTokenizer
from runner.text.chat import chat_style
from support.text import chain_model, tiny_model, watch_reads

COLON, USER, BLANK_LINE, HELLO, WORLD = 59, 24281, 261, 36786, 40213
QUESTION = [{"role": "user", "content": " Hi\r\n\r\n \nthere "}]


@cache
def talker(version="7"):
    """Replies " Hello world", then goes on to write the user's turn."""
    return chain_model(
        [COLON, HELLO, WORLD, BLANK_LINE, USER, COLON], vocabulary=65536, version=version
    )


def test_each_family_has_its_template():
    g1, raven = chat_style(7, ByteTokenizer()), chat_style(4, object.__new__(NeoxTokenizer))
    system = [{"role": "system", "content": "Be brief."}]
    assert g1.render(system + QUESTION, False, "") == (
        "System: Be brief.\n\nUser: Hi\nthere\n\nAssistant:"
    )
    assert g1.render(QUESTION, True, "").endswith("\n\nAssistant: <think")
    assert raven.render(QUESTION, False, "") == "Bob: Hi\nthere\n\nAlice:"


@pytest.mark.parametrize("past", ["Yes.", "Yes.\n", "Yes.\n\n", "Yes.\n\nUser", "Yes.\n\nUser:"])
def test_the_next_turn_completes_whatever_boundary_the_last_reply_wrote(past):
    text = chat_style(7, ByteTokenizer()).render(QUESTION, False, past)
    assert past + text == "Yes.\n\nUser: Hi\nthere\n\nAssistant:"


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
    with pytest.raises(runner.UsageError, match="--think"):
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


@pytest.mark.parametrize(
    "messages", [[], [{"role": "assistant", "content": "a"}], [{"role": "tool", "content": "a"}]]
)
def test_messages_that_ask_for_no_reply_are_refused(messages):
    with pytest.raises(runner.UsageError, match="user"):
        talker().chat(messages)
