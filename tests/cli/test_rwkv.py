import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

import runner
from runner.cli import prompts
from support import RUNNER
from support.text import chain_weights, write_model

TEXT = "Grüße, 世界\n\n  second line "
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be-unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-be": lambda text: ("\ufeff" + text).encode("utf-32-be"),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.safetensors")


@pytest.fixture(scope="module")
def model(path):
    return runner.load_rwkv(path)


@pytest.fixture
def rwkv(cli, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **more: cli("rwkv", "--model", path, "-n", 6, *arguments, **more)


def lines(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def test_stdout_is_the_continuation_alone(rwkv, model):
    expected = (0, model.generate("hi", max_tokens=6).read(), "")
    assert rwkv("--prompt", "hi") == rwkv(stdin=b"hi") == expected


def test_json_and_jsonl_tell_of_the_same_tokens(rwkv, model, path):
    record = json.loads(rwkv("--prompt", "hi", "--format", "json").out)
    events = lines(rwkv("--prompt", "hi", "--format", "jsonl").out)
    timings = record.pop("timings")
    assert list(timings) == ["load_s", "prefill_s", "decode_s"] and min(timings.values()) > 0
    assert record == {
        "text": "".join(event["text"] for event in events),
        "tokens": [event["token"] for event in events],
        "prompt_tokens": 2,
        "cached_tokens": 0,
        "finish_reason": "length",
        "seed": 0,
        "model": str(path),
        "backend": model.backend,
        "precision": model.precision,
    }


def test_every_sampling_flag_and_candles_spellings_reach_the_model(cli, path, model):
    options = {"temperature": 1.5, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "seed": 7}
    options |= {"presence_penalty": 0.3, "frequency_penalty": 0.2, "penalty_decay": 0.9}
    options |= {"repeat_penalty": 1.4, "repeat_last_n": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = cli("rwkv", "--model-id", path, "--sample-len", 20, "--prompt", "hi", *flags)
    assert result.out == model.generate("hi", max_tokens=20, **options).read()


def test_generation_stops_on_0_though_the_config_says_2(cli, tmp_path):
    write_model(tmp_path / "model.safetensors", chain_weights([98, 2, 99, 0], vocabulary=65536))
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).write_text('{"model_type": "rwkv7", "eos_token_id": 2}')
    record = json.loads(cli("rwkv", "-m", tmp_path, "-p", "a", "--format", "json").out)
    assert (record["tokens"], record["finish_reason"]) == ([2, 99], "stop")
    refusal = cli("rwkv", "-m", tmp_path, "-p", "a", "--tokenizer", "neox")
    assert refusal.code == 1 and "use --tokenizer world" in refusal.err


def test_a_document_is_read_once_and_asked_about(rwkv):
    assert rwkv("--prompt", "A document.", "-n", 0, "--save-state", "doc") == (0, "", "")
    assert rwkv("--load-state", "doc", "--prompt", " Who?") == rwkv("--prompt", "A document. Who?")
    assert rwkv("--load-state", "doc") == rwkv("--prompt", "A document.")


def test_score_prints_the_perplexity(rwkv, model):
    score = model.score("some text")
    record = json.loads(rwkv("--score", "--prompt", "some text", "--format", "json").out)
    assert (record["scored_tokens"], record["log_likelihood"]) == (8, score.log_likelihood)
    assert f"{score.perplexity:.4f}" in rwkv("--score", "--prompt", "some text").out
    batch = rwkv("--score", "--batch", "-", stdin=b'"a"\n"some text"')
    assert (batch.code, batch.out) == (1, f"{score.perplexity:.4f}\n")


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_from_any_editor_give_the_clean_result(form, rwkv, model, tmp_path):
    expected = model.generate(TEXT, max_tokens=6).read()
    (tmp_path / "prompt").write_bytes(SAVED_AS[form](f"\n{TEXT}\n \n"))
    assert prompts.trimmed(prompts.read_text("prompt")) == TEXT
    assert rwkv("--prompt-file", "prompt").out == expected
    line = json.dumps({"prompt": TEXT}, ensure_ascii=False)
    (tmp_path / "batch").write_bytes(SAVED_AS[form](f"\n{line}\n \n{line}"))
    assert rwkv("--batch", "batch") == (0, f"{expected}\n" * 2, "")


def test_unmarked_utf_16_that_passes_for_utf_8_gets_a_warning(rwkv):
    assert "if it is UTF-16" in rwkv(stdin="Привет, мир".encode("utf-16-le")).err


def test_a_batch_keeps_its_order_and_a_bad_line_fails_alone(rwkv, model):
    batch = b"""{"prompt": "a", "id": "first", "max_tokens": 12, "seed": 2}
        {"prompt": "b",
        {"text": "c"}
        {"prompt": "d", "temprature": 0}
        {"prompt": "e", "top_p": 7}
        "f\xe2\x80\xa8g"
        {"prompt": [104, 105], "seed": null, "max_tokens": 6.0, "topic": "x"}
    """
    result = rwkv("--batch", "-", "--format", "json", "--seed", 1, stdin=batch)
    records = json.loads(result.out)
    assert [(record["line"], record.get("id"), record["text"]) for record in records] == [
        (1, "first", model.generate("a", max_tokens=12, seed=2).read()),
        (6, None, model.generate("f\u2028g", max_tokens=6, seed=1).read()),
        (7, None, model.generate("hi", max_tokens=6, seed=1).read()),
    ]
    causes = ["2: not JSON", '3: no "prompt"', "4: unknown field 'temprature'", "5: top_p must"]
    causes.append("7: ignoring the field 'topic'")
    assert result.code == 1
    assert all(f"line {c}" in row for c, row in zip(causes, result.err.splitlines(), strict=True))


def test_chat_takes_one_turn_from_a_prompt_or_from_each_line(rwkv, model):
    expected = model.chat("Hi", system="Be brief.", max_tokens=6).read()
    assert rwkv("--chat", "--system", "Be brief.", "--prompt", "Hi").out == expected
    batch = b'{"prompt": "Hi", "system": "Be brief."}'
    result = rwkv("--chat", "--batch", "-", "--format", "jsonl", stdin=batch)
    assert [record["text"] for record in lines(result.out)] == [expected]


@pytest.mark.parametrize(
    ("arguments", "stdin", "code", "cause"),
    [
        (["--prompt", "a", "b"], b"", 2, "not both"),
        (["a", "--json-schema", '{"type": "array", "uniqueItems": true}'], b"", 2, "uniqueItems"),
        (["a", "--json-schema", "missing.json"], b"", 1, "cannot read missing.json"),
        (["a", "--grammar", "-"], b"start: nothing", 2, "nothing"),
        (["a", "--seed", "any"], b"", 2, "--seed"),
        (["a", "--save-state", "/dev/fd/state"], b"", 1, "cannot write /dev/fd/state"),
        (["--prompt", "a", "--think"], b"", 2, "--think needs --chat"),
        (["--batch", "b", "--save-state", "s"], b"", 2, "cannot be combined"),
        (["--prompt", "a", "--top-p", "2"], b"", 2, "top_p must be"),
        (["--prompt", "a", "--save-state", "no/folder"], b"", 1, "cannot write no/folder"),
        (["--prompt-file", "missing"], b"", 1, "cannot read missing"),
        ([], b"one\ntw\xe9\n", 1, "line 2: not valid UTF-8"),
        ([], b"\xef\xbb\xbfone\n\xe9", 1, "line 2: not valid UTF-8;"),
        ([], "one\ntwo".encode("utf-16")[:-1], 1, "line 2: not valid UTF-16"),
        ([], b"a" * 101, 1, "over the limit"),
    ],
)
def test_bad_usage_is_refused_before_the_model_is_looked_for(
    arguments, stdin, code, cause, cli, monkeypatch
):
    monkeypatch.setattr(prompts.read_text, "__defaults__", (100,))
    result = cli("rwkv", "--model", "./absent.pth", *arguments, stdin=stdin)
    assert (result.code, result.out) == (code, "") and cause in result.err


@pytest.fixture
def endless(tmp_path):
    """A command that writes "abab..." for ever, after "a" or "Assistant:"."""
    path = write_model(tmp_path / "endless.safetensors", chain_weights(b":aba"))
    started = []

    def start(*arguments, **streams):
        command = [RUNNER, "rwkv", "-m", path, "-n", "99999999", "--temperature=0", *arguments]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, **streams))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_closed_pipe_ends_quietly(endless):
    process = endless("-p", "a", stdout=subprocess.PIPE)
    assert process.stdout.read(4) == b"baba"
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_in_a_conversation_ctrl_c_stops_the_reply_and_not_the_program(endless, tmp_path):
    ours, theirs = pty.openpty()
    state = tmp_path / "state"
    flags = ["--chat", "--frequency-penalty=0", "--save-state", state]
    process = endless(*flags, stdin=theirs, stdout=theirs)

    def expect(wanted, seen=b""):
        while wanted not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    expect(b"> ")
    os.write(ours, b"/help\n")
    for keys in (b"Hx\x7fi\n", b"two\\\nlines\n", b"one\rpasted\rtext"):
        expect(b"> ")
        os.write(ours, keys)
        expect(b"abab")
        process.send_signal(signal.SIGINT)
    expect(b"> ")
    os.write(ours, b"\x04")
    assert process.wait(60) == 0
    os.close(ours), os.close(theirs)
    model = runner.load_rwkv(tmp_path / "endless.safetensors")
    text = model.decode(model.load_state(state).history.tokens)
    assert text.startswith("User: Hi\n\nAssistant:abab")
    assert "\n\nUser: two\nlines\n\nAssistant:abab" in text
    assert "\n\nUser: one\npasted\ntext\n\nAssistant:abab" in text


def test_a_state_never_replaces_what_the_command_reads(cli, tmp_path):
    model, document = write_model(tmp_path / "model.safetensors"), tmp_path / "document.txt"
    document.write_text("a document")
    before = [file.read_bytes() for file in sorted(tmp_path.iterdir())]
    for name, target in ((model, model), (tmp_path, model), (model, document)):
        result = cli("rwkv", "-m", name, "--prompt-file", document, "--save-state", target)
        assert (result.code, "would overwrite" in result.err) == (2, True)
    assert [file.read_bytes() for file in sorted(tmp_path.iterdir())] == before


def test_the_state_is_saved_though_the_reader_has_gone(path, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [RUNNER, "rwkv", "-m", path, "-p", "ab", "-n", "9", "--save-state", tmp_path / "s"]
    assert subprocess.run(command, stdout=writer, check=False).returncode == 0
    os.close(writer)
    assert runner.load_rwkv(path).load_state(tmp_path / "s").position == 11


def test_a_number_that_json_cannot_write_back_fails_its_line_alone(cli, path):
    lines = b'{"prompt": "a", "id": 1e999}\n{"prompt": "b", "id": 1.5}\n'
    result = cli("rwkv", "-m", path, "-n", 1, "--batch", "-", "-f", "jsonl", stdin=lines)
    assert (result.code, json.loads(result.out)["id"], "line 1" in result.err) == (1, 1.5, True)


@pytest.mark.parametrize("option", ["--batch", "--prompt-file", "--load-state", "--model"])
def test_an_empty_path_is_bad_usage(cli, path, option):
    assert cli("rwkv", "-m", path, option, "").code == 2


def test_files_a_pipe_and_the_prompt_are_joined(rwkv, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"file {name}\n")

    def read(*arguments):
        result = rwkv("--score", "--logprobs", 0, "-f", "json", *arguments, stdin=b"piped\n")
        return "".join(token["text"] for token in json.loads(result.out)["logprobs"])

    files = ["--prompt-file", "a", "--prompt-file", "b"]
    assert read(*files) == "ile a\n\nfile b"
    assert read("--prompt-file", "-", *files[:2], "-p", "Why?") == "iped\n\nfile a\n\nWhy?"
    assert read("Why", "not?") == "iped\n\nWhy not?"
    assert read("-") == "iped"
    assert read("--prompt", "Why?") == "hy?"


def test_a_chat_warns_of_an_unread_pipe_and_of_an_empty_message(rwkv):
    assert "unread" in rwkv("--chat", "--prompt", "Summarise:", stdin=b"text").err
    assert rwkv("--chat", "--prompt", "Hi").err == rwkv("--chat", "Hi", stdin=b"text").err == ""
    assert "empty" in rwkv("--chat", stdin=b"\n").err


def test_a_random_seed_is_reported_and_can_be_given_again(rwkv):
    first, second = (json.loads(rwkv("a", "--seed", "random", "-f", "json").out) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert rwkv("a", "--seed", first["seed"]).out == first["text"]


def test_a_schema_or_grammar_shapes_the_output_and_a_cut_one_says_so(rwkv, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}', "utf-16")
    (tmp_path / "rules.gbnf").write_text('root ::= "x" [0-9] "y"')
    assert rwkv("a", "--json-schema", "schema.json")[1:] in [('"yes"', ""), ('"no"', "")]
    assert re.fullmatch(r"x\dy", rwkv("a", "--grammar", "rules.gbnf").out)
    cut = rwkv("a", "--json-schema", '{"const": "a long text"}')
    assert (cut.out, "cut short" in cut.err) == ('"a lon', True)
    line = b'{"prompt": "a", "json_schema": {"const": "a long text"}}'
    assert "line 1: the output was cut short" in rwkv("--batch", "-", stdin=line).err


def test_logprobs_come_in_every_format(rwkv, model):
    expected = list(model.generate("hi", max_tokens=6, logprobs=2))
    events = lines(rwkv("hi", "--logprobs", 2, "-f", "jsonl").out)
    assert [event["logprob"] for event in events] == [token.logprob for token in expected]
    assert json.loads(rwkv("hi", "--logprobs", 2, "-f", "json").out)["logprobs"] == events
    first = rwkv("hi", "--logprobs", 2).out.split("\n")[0].split("\t")
    numbers = [token.logprob for token in (expected[0], *expected[0].top_logprobs)]
    assert list(map(float, first[1::2])) == pytest.approx(numbers, abs=1e-4)


def test_a_batch_as_text_hints_when_its_lines_cannot_be_matched(rwkv, monkeypatch):
    batch = b'{"prompt": "a", "id": "x", "grammar": "start: \\"1\\\\n2\\""}'
    result = rwkv("--batch", "-", stdin=batch)
    assert (result.out, "jsonl" in result.err) == ("1\n2\n", True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert rwkv("--batch", "-", stdin=batch) == (0, "[line 1 (x)] 1\n2\n", "")


def test_a_bad_chat_field_fails_its_line_alone(rwkv):
    batch = b'{"prompt": "a", "think": "false"}\n{"prompt": "b", "system": 3}\n"c"'
    result = rwkv("--chat", "--batch", "-", "-f", "jsonl", stdin=batch)
    assert (result.code, [record["line"] for record in lines(result.out)]) == (1, [3])
    assert "line 1: think must be" in result.err and "line 2: " in result.err


def test_many_unknown_fields_give_few_warnings(capfd):
    text = "".join(f'{{"prompt": "a", "field{number}": 1}}\n' for number in range(50))
    assert len(list(prompts.batch_requests(text, "batch", ["seed"], False))) == 50
    assert capfd.readouterr().err.count("\n") == prompts.MAX_FIELD_WARNINGS


def test_the_help_has_sections_and_examples(cli):
    assert {"Model:", "Sampling:", "Output:", "  Examples:"} <= {*cli("rwkv", "-h").out.split("\n")}


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (["a", "--json-schema", '{"name": "string"}'], "constrain nothing: 'name'"),
        (["a", "--json-schema", '{"items": {"propertys": {}}}'], "constrain nothing: 'propertys'"),
        (["a", "--stop", "\\n"], "two characters"),
        (["--prompt-file", "empty.txt"], "the prompt is empty"),
        (["empty.txt"], "use --prompt-file"),
    ],
)
def test_a_likely_slip_gets_a_warning(rwkv, tmp_path, arguments, warning):
    (tmp_path / "empty.txt").touch()
    code, _, err = rwkv(*arguments)
    assert (code, warning in err) == (0, True)


def test_a_schema_with_properties_and_no_type_gives_an_object(rwkv):
    schema = '{"properties": {"a": {"const": 1}}, "required": ["a"]}'
    for seed in range(4):
        assert (
            rwkv("a", "-n", 20, "--seed", seed, "--json-schema", schema).out.strip() == '{"a": 1}'
        )


def test_a_random_seed_is_reported_to_a_script_too(rwkv):
    _, out, err = rwkv("a", "--seed", "random")
    assert rwkv("a", "--seed", re.fullmatch(r"\[seed (\d+)\]\n", err)[1]).out == out
