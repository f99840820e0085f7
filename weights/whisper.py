"""Whisper checkpoints from transformers, mlx-community and OpenAI, renamed for our network."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from runner.errors import ModelError
from runner.weights import hub
from runner.weights.checkpoint import Checkpoint
from runner.weights.mapped import Lazy, reading
from runner.weights.published import MAX_JSON_BYTES, Makers, Published, read_json, read_published
from runner.weights.quantize import Tensor, dense
from runner.weights.renaming import rename
from runner.weights.sources import locate

HEAD_SIZE = 64  # in every size of Whisper
_TIMESTAMP_TOKENS = 1501  # they end the vocabulary

# For each vocabulary size, the repos that share its tokenizer.
_TOKENIZERS = {
    size: tuple(f"openai/whisper-{name}" for name in names)
    for size, names in {
        51864: ("tiny.en", "base.en", "small.en", "medium.en"),
        51865: ("tiny", "base", "small", "medium", "large-v2", "large"),
        51866: ("large-v3-turbo", "large-v3"),
    }.items()
}

_TRANSFORMERS = (
    (r"^model\.", ""),
    (r"^proj_out\.", "decoder.head."),
    (r"\.embed_tokens\.", ".token_embedding."),
    (r"\.embed_positions\.weight", ".positional_embedding"),
    (r"^encoder\.layer_norm\.", "encoder.ln_post."),
    (r"^decoder\.layer_norm\.", "decoder.ln."),
    (r"\.layers\.", ".blocks."),
    (r"\.final_layer_norm\.", ".mlp_ln."),
    (r"_layer_norm\.", "_ln."),
    (r"\.self_attn", ".attn"),
    (r"\.encoder_attn", ".cross_attn"),
    (r"\.q_proj\.", ".query."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"\.out_proj\.", ".out."),
    (r"\.fc(?=[12]\.)", ".mlp"),
)
_OPENAI = (
    (r"\.mlp\.0\.", ".mlp1."),
    (r"\.mlp\.2\.", ".mlp2."),
)
EMBEDDING, HEAD = "decoder.token_embedding.weight", "decoder.head.weight"


def open_whisper(
    model: str | Path, revision: str | None = None, offline: bool = False
) -> Checkpoint:
    source = locate(str(model), revision, offline, "whisper")
    return as_whisper(read_published(source, "whisper"), offline)


def as_whisper(published: Published, offline: bool) -> Checkpoint:
    published.require("whisper")
    makers = _renamed(published)
    stored_heads = makers.pop("alignment_heads", None)
    tensors = Lazy(makers)
    shape = tensors[EMBEDDING].shape if EMBEDDING in tensors else ()
    if len(shape) != 2:
        raise published.refusal("has no decoder, so it cannot transcribe")
    vocabulary, width = shape
    _check_head_size(published, width)

    settings = read_json(published.source.companion("generation_config.json"))
    heads = settings.pop("alignment_heads", None) or (
        stored_heads and dense(stored_heads()).tolist()
    )
    if _heads_exist(heads, tensors, width):
        settings["alignment_heads"] = heads
    tokenizer = _find_tokenizer(published, vocabulary, offline)
    return Checkpoint(published.source.name, tensors, tokenizer, settings, published.bits)


def _renamed(published: Published) -> Makers:
    makers = dict(published.tensors.makers)
    if any(".layers." in name for name in makers):
        makers = rename(makers, _TRANSFORMERS)
        if HEAD in makers and published.config.get("tie_word_embeddings") is not False:
            # Of two tied tensors, a file may hold either or both.
            makers.setdefault(EMBEDDING, makers.pop(HEAD))
    else:
        makers = rename(makers, _OPENAI)
    for name in {"encoder.conv1.weight", "encoder.conv2.weight"} & makers.keys():
        makers[name] = partial(_channels_last, makers[name])
    return makers


def _channels_last(make: Callable[[], Tensor]) -> Tensor:
    """torch stores (outputs, inputs, 3) and MLX (outputs, 3, inputs)."""
    weight = dense(make())
    return weight.swapaxes(1, 2) if weight.shape[2:] == (3,) else weight


def _check_head_size(published: Published, width: int) -> None:
    """No tensor shows the number of heads, and a wrong one would only give wrong text."""
    dims = published.config.get("dims")
    stated = dims if isinstance(dims, dict) else published.config
    keys = ("encoder_attention_heads", "decoder_attention_heads", "n_audio_head", "n_text_head")
    if any(type(stated.get(key)) is int and stated[key] * HEAD_SIZE != width for key in keys):
        raise published.refusal(f"has attention heads of another size than Whisper's {HEAD_SIZE}")


def _heads_exist(heads: object, tensors: Mapping[str, Tensor], width: int) -> bool:
    """Distilled models often keep their teacher's list, which names layers that they lack."""
    return (
        isinstance(heads, list)
        and bool(heads)
        and all(
            isinstance(pair, list)
            and [type(number) for number in pair] == [int, int]
            and f"decoder.blocks.{pair[0]}.cross_attn.query.weight" in tensors
            and 0 <= pair[1] < width // HEAD_SIZE
            for pair in heads
        )
    )


def _find_tokenizer(published: Published, vocabulary: int, offline: bool) -> Path:
    own = published.source.companion("tokenizer.json")
    if own and _tokenizer_matches(own, vocabulary):
        return own
    problem = "has a tokenizer.json that does not fit it" if own else "has no tokenizer.json"
    if vocabulary not in _TOKENIZERS:
        raise published.refusal(
            f"{problem}, and its {vocabulary} tokens are not one of Whisper's vocabularies; "
            "put the model's own tokenizer.json in its folder"
        )
    try:
        return hub.fetch_any(_TOKENIZERS[vocabulary], "tokenizer.json", offline)
    except ModelError as error:
        raise published.refusal(f"{problem}, and OpenAI's is not at hand:\n{error}") from error


def _tokenizer_matches(tokenizer: Path, vocabulary: int) -> bool:
    """Checks the last special token's id, without parsing the megabytes of merges after it."""
    with reading(tokenizer), tokenizer.open("rb") as file:
        text = file.read(min(tokenizer.stat().st_size, MAX_JSON_BYTES)).decode("latin-1")
    start = re.search(r'"added_tokens"\s*:\s*', text)
    try:
        tokens: Any = json.JSONDecoder().raw_decode(text, start.end())[0] if start else []
        last = next(int(token["id"]) for token in tokens if token["content"] == "<|notimestamps|>")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, StopIteration):
        return False
    # A fine-tune may have added or pruned tokens.
    return (
        last + 1 + _TIMESTAMP_TOKENS == vocabulary
        if vocabulary in _TOKENIZERS
        else last < vocabulary
    )
