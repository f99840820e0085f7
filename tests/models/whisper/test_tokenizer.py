import json
import random

import pytest

from runner import ModelError, UsageError
from runner.models.whisper.languages import LANGUAGES, language_code
from runner.models.whisper.tokenizer import Tokenizer
from runner.weights.whisper import open_whisper
from support.checkpoints import whisper_tokenizer

TEXT = "naïve 日本語 and 🎉, ♪\n"


@pytest.fixture(scope="module")
def real(whisper_tiny):
    return Tokenizer(open_whisper(whisper_tiny).tokenizer, 51865)


@pytest.mark.parametrize(
    ("size", "languages", "ids"),
    [
        (51864, 99, [50256, 50257, 50357, 50358, 50360, 50361, 50362, 50363]),
        (51865, 99, [50257, 50258, 50358, 50359, 50361, 50362, 50363, 50364]),
        (51866, 100, [50257, 50258, 50359, 50360, 50362, 50363, 50364, 50365]),
    ],
)
def test_each_family_has_its_ids(tmp_path, size, languages, ids):
    codes = ["en", *(code for code in LANGUAGES if code not in ("en", "yue")), "yue"]
    (tmp_path / "t.json").write_bytes(whisper_tokenizer(size, codes[:languages]))
    found = Tokenizer(tmp_path / "t.json", size)
    markers = [found.sot_prev, found.no_speech, found.no_timestamps, found.timestamp_begin]
    assert [found.eot, found.sot, *found.tasks.values(), *markers] == ids
    opening = [50257] if size == 51864 else [50258, 50259, ids[3]]
    assert found.sot_sequence("en", "transcribe") == opening
    assert ("yue" in found.languages) == (size == 51866)


def test_the_suppressed_tokens_are_the_published_ones(real, whisper_tiny):
    published = open_whisper(whisper_tiny).settings.get("suppress_tokens")
    if not published:
        pytest.skip("this copy of tiny has no generation config")
    assert set(real.suppressed) == {*published, *real.tasks.values(), real.no_timestamps}


def test_text_survives_the_round_trip(real):
    assert real.encode(" Hello and welcome.") == [2425, 293, 2928, 13]
    assert real.decode(real.encode(TEXT)) == TEXT


def test_markers_in_a_prompt_stay_text(real):
    assert max(real.encode("<|endoftext|><|de|><|1.00|> \udcff")) < real.eot


def test_pieces_are_whole_characters_and_join_to_a_one_shot_decode(tokenizer):
    tokens = tokenizer.encode(TEXT)
    assert len(tokens) == len(TEXT.encode())
    assert [piece for piece in tokenizer.pieces(tokens) if piece] == list(TEXT)
    for stop in range(len(tokens)):
        cut = [*tokens[:stop], tokenizer.timestamp_begin]
        assert "".join(tokenizer.pieces(cut)) == TEXT.encode()[:stop].decode(errors="replace")


def test_a_tokenizer_that_is_missing_or_too_large_is_refused(random_folder):
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        Tokenizer(None, 1864)
    with pytest.raises(ModelError, match="does not fit"):
        Tokenizer(random_folder / "tokenizer.json", 1863)


def test_a_damaged_tokenizer_is_refused_or_works(tmp_path):
    draw, path, refused = random.Random(0), tmp_path / "t.json", 0
    sound = json.loads(whisper_tokenizer())
    del sound["added_tokens"][11:]  # the timestamps, which older files do not list either
    for _ in range(150):
        document = json.loads(json.dumps(sound))
        entry, words = draw.choice(document["added_tokens"]), document["model"]["vocab"]
        places = [(entry, "id"), (entry, "content"), (words, draw.choice('Ġ"#a'))]
        holder, key = draw.choice([*places, (document, "added_tokens"), (document, "model")])
        holder[key] = draw.choice([None, -1, 0, 2**70, 1.5, "x", [], [[]], {}])
        text = json.dumps(document)
        path.write_text(text[: draw.choice([None, None, None, draw.randrange(len(text))])])
        try:
            found = Tokenizer(path, 1864)
        except ModelError:
            refused += 1
        else:
            assert all(0 <= token < 1864 for token in found.suppressed)
            assert isinstance(found.decode(range(1864)), str)
    assert 75 < refused < 150


@pytest.mark.parametrize("given", ["pt", "PT", "Portuguese", "pt-BR", " pt_BR "])
def test_a_language_is_a_code_a_name_or_a_locale(given):
    assert language_code(given) == "pt"


def test_an_unknown_language_is_refused():
    with pytest.raises(UsageError, match="unknown language 'klingon'"):
        language_code("klingon")
