"""What lies beside an RWKV checkpoint's weights: its vocabulary, and how it chats."""

import posixpath
import re
import warnings
from pathlib import Path
from typing import Any

from runner.errors import ModelError, RunnerWarning
from runner.weights.mapped import Malformed, reading
from runner.weights.published import FORMAT_KEY, Published, read_json
from runner.weights.sources import Source

_WORLD = "rwkv_vocab_v20230424.txt"
_USUAL = ("vocab.txt", "tokenizer.json", "rwkv_vocab_v20230424.json", "20B_tokenizer.json")
_OWN = re.compile(r"rwkv_vocab.*\.txt", re.I)  # whatever model lies beside it, it is RWKV's
_ANY = re.compile(r".*vocab.*\.(txt|json)", re.I)
_SERIES = re.compile(r"(?<![a-z0-9])g[01](?![0-9])[a-z]?(?![a-z])|world", re.I)
_MAX_TEMPLATE_BYTES = 1 << 20


def find_vocabulary(source: Source) -> tuple[Path | None, list[str]]:
    """The file to use, and the names of other vocabularies that might have been meant."""
    folder = posixpath.dirname(source.weights)
    beside = [posixpath.basename(f) for f in source.files if posixpath.dirname(f) == folder]
    others = sorted(
        name for name in beside if _ANY.fullmatch(name) and name not in (_WORLD, *_USUAL)
    )
    if found := source.find(_WORLD) or source.companion(*_USUAL):
        return found, [name for name in others if name.endswith(".txt")]
    if len(others) == 1 and (_OWN.fullmatch(others[0]) or not source.lone):
        return source.fetch(others[0]), []
    return None, others


def text_settings(published: Published) -> dict[str, Any]:
    """`series`, `chat_template`, `bos_token`, `eos_token` and `added_tokens`, as far as known."""
    source = published.source
    series = _series(source.name) or _series(str(published.config.get("name", "")))
    try:
        return series | _read_settings(published)
    except ModelError as error:  # an earlier release did not download these files
        text = f"{error}\nChats use the template of the model's family in place of its own."
        warnings.warn(text, RunnerWarning, stacklevel=1)
        return series


def _read_settings(published: Published) -> dict[str, Any]:
    source = published.source
    if FORMAT_KEY in published.config:  # `runner convert` stored them
        return read_json(source.companion("generation_config.json"))
    config = read_json(source.companion("tokenizer_config.json"))
    template = config.get("chat_template") or published.config.get("chat_template")
    if isinstance(template, list):  # several, by name
        named = {str(t.get("name")): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    if path := source.companion("chat_template.jinja"):
        with reading(path):
            if path.stat().st_size > _MAX_TEMPLATE_BYTES:
                raise Malformed("it is too large")
            template = path.read_text("utf-8-sig", "replace")
    settings: dict[str, Any] = {}
    if isinstance(template, str):
        settings["chat_template"] = template
        settings |= {
            k: text for k in ("bos_token", "eos_token") if (text := _spelled(config.get(k)))
        }
    added = {str(i): text for text, i in read_json(source.companion("added_tokens.json")).items()}
    if isinstance(listed := config.get("added_tokens_decoder"), dict):
        added |= {token: _spelled(entry) for token, entry in listed.items()}
    added = {token: text for token, text in added.items() if text and token != "0"}
    return settings | ({"added_tokens": added} if added else {})


def _series(name: str) -> dict[str, Any]:
    """Only its name tells a G1 model from a World one. A file's folder may be what has it."""
    for part in reversed(re.split("[/:]", name)[-3:]):
        if found := _SERIES.findall(part):
            return {"series": "world" if all(f.lower() == "world" for f in found) else "g1"}
    return {}


def _spelled(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
