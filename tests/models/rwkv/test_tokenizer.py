import json
import random
import subprocess
import sys

import pytest

import runner
from runner import RunnerWarning
from runner.models import byte_level
from runner.models.rwkv import vocabulary
from runner.models.rwkv.tokenizer import (
    ByteTokenizer,
    NeoxTokenizer,
    WorldTokenizer,
    choose_tokenizer,
    read_tokenizer,
    tokenizer_for,
)
from runner.weights.rwkv import open_rwkv
from support.text import tiny_weights, world_entries, write_model

SPELLING = byte_level._LETTERS
SCRIPTS = [(9, 13), (32, 126), (32, 126), (0xC0, 0x17F), (0x400, 0x6FF), (0x900, 0x97F)]
SCRIPTS += [(0x3040, 0x30FF), (0x4E00, 0x9FFF), (0xAC00, 0xD7A3), (0x1F300, 0x1F9FF)]


def spell(token):
    return "".join(SPELLING[byte] for byte in token)


def text_or(token, other):
    try:
        return token.decode()
    except UnicodeDecodeError:
        return other


def numbered(entries, end="\n"):
    lines = (f"{i} {text_or(t, t)!r} {len(t)}{end}" for i, t in enumerate(entries) if i)
    return "".join(lines)


def wordpiece(entries):
    vocab = {spell(t) or "<|endoftext|>": i for i, t in enumerate(entries)}
    vocab[f"\ue000{len(entries)}\ue001"] = len(entries)
    return json.dumps({"model": {"type": "WordPiece", "vocab": vocab}})


FORMS = {
    "numbered lines": numbered,
    "numbered lines from Windows": lambda entries: "\ufeff" + numbered(entries, "\r\n") + "\r\n",
    "a literal a line": lambda entries: "".join(f"{t or b'<s>'!r}\n" for t in entries),
    "id to token": lambda entries: json.dumps(
        {i: text_or(t, list(t)) for i, t in enumerate(entries) if i}
    ),
    "token to id": lambda entries: json.dumps(
        {text_or(t, repr(t)): i for i, t in enumerate(entries) if i}
    ),
    "wordpiece": wordpiece,
}


def neox_document(size=50277):
    """Laid out as GPT-NeoX's is: two special tokens, bytes, merges, then runs of spaces."""
    tokens = ["<|endoftext|>", "<|padding|>", *SPELLING.values(), "hi", "Ġhi"]
    tokens += [f"w{index}" for index in range(size - len(tokens) - 1)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": 0, "content": "<|endoftext|>", "special": True, **flags},
            {"id": size - 1, "content": "   ", "special": False, **flags},
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": ["h i", "Ġ hi"],
        },
    }


@pytest.fixture(scope="module")
def entries():
    return world_entries()


@pytest.fixture(scope="module")
def world():
    return read_tokenizer(vocabulary.packaged_world())


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("Hello, world!\n\n", [33155, 45, 40213, 34, 261]),
        ("User: hi\n\nAssistant:", [24281, 59, 4571, 261, 5585, 41693, 59]),
        ("안녕 🦆", [18815, 3266, 150, 33, 3319, 167, 135]),
        ("", []),
    ],
)
def test_world_gives_the_published_ids(world, text, ids):
    assert world.encode(text) == ids
    assert world.decode([0, *ids, 65535]) == text


def test_world_equals_the_rwkv_package_on_every_entry_and_on_mixed_scripts(world, entries):
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    theirs = TRIE_TOKENIZER(vocabulary.packaged_world())
    assert {i: world.piece(i) for i in range(1, world.size)} == theirs.idx2token
    assert all([*world._encode(token)] == theirs.encodeBytes(token) for token in entries)
    draw = random.Random(0)
    for _ in range(500):
        words = [text_or(draw.choice(entries), " ")[: draw.randint(1, 40)] for _ in range(20)]
        words += [chr(draw.randint(*draw.choice(SCRIPTS))) * draw.randint(1, 3) for _ in range(20)]
        text = "".join(draw.sample(words, len(words)))
        assert world.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_world_vocabulary_has_the_same_tokens(form, entries, tmp_path):
    (tmp_path / "file").write_bytes(FORMS[form](entries).encode())
    tokenizer = choose_tokenizer(65536, tmp_path / "file", None)
    assert [tokenizer.piece(index) for index in range(len(entries))] == entries
    assert 0 not in tokenizer.encode("<s><|endoftext|>")


def test_the_rwkv_package_is_read_but_not_imported():
    code = (
        "import sys; from runner.models.rwkv.tokenizer import choose_tokenizer;"
        "print(choose_tokenizer(65536, None, None, True).encode('hi'), 'rwkv' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1922] False\n"


def test_neox_is_fetched_once_and_streams_bytes(hub):
    hub.publish("RWKV/rwkv-4-169m-pile", {"tokenizer.json": json.dumps(neox_document()).encode()})
    assert isinstance(choose_tokenizer(50304, None, None), NeoxTokenizer)
    tokenizer = choose_tokenizer(50277, "neox", None, offline=True)
    assert tokenizer.encode("hi hi   <|endoftext|>") == [258, 259, 50276, 0]
    assert [tokenizer.piece(token) for token in tokenizer.encode("é")] == [b"\xc3", b"\xa9"]
    assert tokenizer.decode([0, 258, 50276, 50300]) == "hi   "


def test_the_tokenizer_is_chosen_from_the_vocabulary_size():
    assert isinstance(choose_tokenizer(65536, None, None), WorldTokenizer)
    assert isinstance(choose_tokenizer(256, None, None), ByteTokenizer)
    with pytest.raises(runner.ModelError, match="`tokenizer=PATH`"):
        choose_tokenizer(20096, None, None)


@pytest.mark.parametrize(
    ("rows", "asked", "advice"),
    [(65536, "neox", "world"), (65536, "bytes", "world"), (50304, "world", "neox")],
)
def test_a_tokenizer_that_does_not_fit_is_refused(rows, asked, advice):
    with pytest.raises(runner.ModelError, match=f"use `tokenizer='{advice}'`"):
        choose_tokenizer(rows, asked, None)


def test_a_world_model_never_uses_a_neox_file_that_lies_beside_it(tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(neox_document()))
    with pytest.warns(runner.RunnerWarning, match="50277 tokens but the model has 65536"):
        assert isinstance(choose_tokenizer(65536, None, path), WorldTokenizer)
    with pytest.raises(runner.ModelError, match="use `tokenizer='world'`"):
        choose_tokenizer(65536, path, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 'a' 1\n2 'b' 2\n", "line 2"),
        ("1 'a' 1\n2\n3 'c' 1", "line 2"),
        ("1 __import__('os').abort() 1\n", "line 1"),
        ("9999999 'a' 1\n", "ids from 0"),
        ('{"1": 99999999999, "2": "a"}', "not an RWKV vocabulary"),
        ('{"a": 99999999999}', "ids from 0"),
        ('{"1": ' + "[" * 100000, "not an RWKV vocabulary"),
        ("", "must have tokens"),
    ],
    ids=range(8),
)
def test_a_bad_vocabulary_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(runner.ModelError, match=cause):
        read_tokenizer(tmp_path / "file")


@pytest.mark.parametrize("form", [*sorted(FORMS.keys() - {"token to id"}), "neox"])
def test_a_damaged_vocabulary_is_refused_or_still_round_trips(form, entries, tmp_path):
    whole = json.dumps(neox_document(270)) if form == "neox" else FORMS[form](entries[:400])
    draw, refused = random.Random(form), 0
    for _ in range(120):
        data = bytearray(whole.encode())
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(data))
            junk = bytes(draw.choices(b"0199 '\"\\\nbx-{[\xff", k=draw.randint(0, 6)))
            data[start : start + draw.randint(0, 4)] = junk
        (tmp_path / "file").write_bytes(data)
        try:
            tokenizer = read_tokenizer(tmp_path / "file")
            text = tokenizer.decode(tokenizer.encode("hi é 1"))
        except runner.RunnerError:
            refused += 1
        else:
            assert text == "hi é 1" or form == "neox"  # its merges and ids can be made to disagree
    assert 0 < refused < 120


def test_a_lone_surrogate_is_an_error_that_says_where(world):
    with pytest.raises(runner.InputError, match="character 2"):
        world.encode("ab\udcff")


def found_in(folder, name="model.safetensors"):
    write_model(folder / name, tiny_weights(layers=1))
    return open_rwkv(folder / name)


@pytest.mark.parametrize("weights", ["model.safetensors", "tuned.pth"])
def test_a_vocabulary_under_another_name_is_used(weights, tmp_path):
    (tmp_path / "rwkv_vocab_v20250609.txt").write_text(numbered([b"", b"a", b"b", b"ab"]))
    assert tokenizer_for(found_in(tmp_path, weights), 4, None, True).encode("abb") == [3, 2]


def test_a_vocabulary_that_may_be_another_models_is_warned_of(tmp_path, recwarn):
    (tmp_path / "my_vocab.txt").write_text(numbered([b"", b"a"]))
    checkpoint = found_in(tmp_path, "tuned.pth")
    tokenizer_for(checkpoint, 256, "bytes", True)
    assert not recwarn
    with pytest.warns(RunnerWarning, match="my_vocab.txt"):
        tokenizer_for(checkpoint, 256, None, True)


def test_added_tokens_have_their_text_and_65530_is_a_blank_line(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<|end|>": 0, "<|image|>": 65532}')
    tokenizer = tokenizer_for(found_in(tmp_path), 65536, None, True)
    assert tokenizer.decode([65530, 65531, 65532, 0]) == "\n\n<|image|>"
    assert tokenizer.encode("\n\n<|image|>") == [261, 65532]


def test_neox_encodes_a_long_text_in_parts_with_the_same_ids(monkeypatch):
    tokenizer, text = NeoxTokenizer(neox_document(300)), "hi hi   hi\n\nhié hi \n hi" * 3
    whole = tokenizer.encode(text)
    monkeypatch.setattr("runner.models.rwkv.tokenizer._PART_BYTES", 1)
    assert tokenizer.encode(text) == whole
