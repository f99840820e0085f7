"""RWKV checkpoints in every published layout, renamed to BlinkDL's own."""

import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runner.errors import ModelError, RunnerWarning
from runner.weights import hub
from runner.weights.checkpoint import Checkpoint
from runner.weights.companions import find_vocabulary, text_settings
from runner.weights.mapped import Lazy
from runner.weights.names import DEFAULT_RWKV, SHORT_NAMES
from runner.weights.published import Makers, Published, read_published
from runner.weights.quantize import Tensor, dense
from runner.weights.renaming import rename
from runner.weights.sources import locate

_NEOX_REPOS = ("RWKV/rwkv-4-169m-pile", "RWKV/rwkv-4-430m-pile")

_PREFIXES = ((r"^(_forward_module|_orig_mod|rwkv7?)\.", ""),)
_TRANSFORMERS = (
    (r"^embeddings\.", "emb."),
    (r"\.pre_ln\.", ".ln0."),
    (r"\.attention\.", ".att."),
    (r"\.feed_forward\.", ".ffn."),
    (r"\.time_mix_(?=key|value|receptance|gate)(\w)\w+", r".time_mix_\1"),
)
_CANDLE_V6 = ((r"\.time_mix_", ".time_maa_"),)
_FLA = (
    (r"^model\.embeddings\.", "emb."),
    (r"^model\.norm\.", "ln_out."),
    (r"^lm_head\.", "head."),
    (r"^model\.layers\.", "blocks."),
    (r"\.pre_norm\.", ".ln0."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.attn\.", ".att."),
    (r"\.g_norm\.", ".ln_x."),
    (r"\.r_proj\.", ".receptance."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"\.o_proj\.", ".output."),
    (r"_lora\.lora\.0\.weight$", "1"),
    (r"_lora\.lora\.2\.weight$", "2"),
    (r"_lora\.lora\.2\.bias$", "0"),
)
_FLA_LOW_RANK = re.compile(r".*\.att\.[wavg][12]")

_NATIVE = re.compile(
    r"emb\.weight|(head|ln_out)\.(weight|bias)|blocks\.\d+\.("
    r"(ln[012]|att\.ln_x|(att|ffn)\.(receptance|key|value|output|gate))\.(weight|bias)|"
    r"(att|ffn)\.(x_\w|time_(mix|maa)_\w\d?)|"
    r"att\.([wavg][012]|k_k|k_a|r_k|time_(decay(_w[12])?|first|faaaa|state)))"
)
# Tensors outside the network, such as an optimiser's or a reward head's, change no result.
_INSIDE = re.compile(r"blocks\.|emb|head|ln_|pos_emb")
# Part of a tensor's name, and the variant that it identifies.
_UNSUPPORTED_VARIANTS = {
    "qkv.": "RWKV-7b, which adds attention layers",
    ".ffn.enn.": "RWKV-8, which adds DeepEmbed layers",
    ".s_emb": "RWKV-7a, which adds DeepEmbed layers",
    ".self_attn.": "a hybrid of RWKV and a transformer such as Qwen",
    ".attn.q_proj.": "a hybrid of RWKV and a transformer",
    ".attn.bonus": "RWKV-6 in flash-linear-attention's layout",
}


def open_rwkv(model: str | Path, revision: str | None = None, offline: bool = False) -> Checkpoint:
    name = str(model)
    try:
        published = read_published(locate(name, revision, offline, "rwkv"), "rwkv")
    except ModelError as error:
        if SHORT_NAMES["rwkv"].get(name, name) != DEFAULT_RWKV:
            raise
        advice = "That is the default model. `model='demo'` is a toy that needs no download."
        raise ModelError(f"{error}\n{advice}") from error
    return as_rwkv(published)


def as_rwkv(published: Published) -> Checkpoint:
    _refuse_unsupported(published)
    published.require("rwkv")
    tensors = Lazy(_native(published))
    if _is_web_rwkv(tensors):
        raise published.refusal("is converted for web-rwkv; use the .pth that it was made from")
    unknown = [name for name in tensors if not _NATIVE.fullmatch(name)]
    if inside := next(filter(_INSIDE.match, unknown), None):
        raise published.refusal(
            f"has {inside[:80]}, which is no part of RWKV 4 to 7; without it, the results "
            "would be wrong"
        )
    if unknown:
        warnings.warn(
            f"{published.source.name} has {len(unknown)} tensor(s) outside the network, which "
            f"are ignored, such as {unknown[0][:80]}",
            RunnerWarning,
            stacklevel=1,
        )
    vocabulary = published.vocabulary
    tokenizer, unused = (None, []) if vocabulary else find_vocabulary(published.source)
    settings = text_settings(published)
    return Checkpoint(
        published.source.name, tensors, tokenizer, settings, published.bits, vocabulary, unused
    )


def neox_tokenizer(offline: bool = False) -> Path:
    """The tokenizer.json of the Pile and Raven models."""
    try:
        return hub.fetch_any(_NEOX_REPOS, "tokenizer.json", offline)
    except ModelError as error:
        raise ModelError(
            f"{error}\nThat repo has the NeoX tokenizer; `tokenizer=PATH` takes a copy of it."
        ) from error


def tuned_states(tensors: Mapping[str, Tensor]) -> list[NDArray[np.float32]]:
    """Each block's initial state as (heads, key, value); none if the file is not state-tuned."""
    names = rename({name: name for name in tensors if name.endswith(".time_state")}, _PREFIXES)
    if names and (other := next((n for n in tensors if n not in names.values()), None)):
        raise ModelError(f"it holds more than a tuned state, such as {other[:80]}; is it a model?")
    wanted = [names.get(f"blocks.{block}.att.time_state") for block in range(len(names))]
    states = [dense(tensors[name]).astype(np.float32) for name in wanted if name]
    if len(states) < len(names) or not all(s.ndim == 3 and np.isfinite(s).all() for s in states):
        raise ModelError("its time_state tensors are not finite matrices, one set for each block")
    return [np.ascontiguousarray(state.swapaxes(1, 2)) for state in states]  # stored value first


def _refuse_unsupported(published: Published) -> None:
    names = list(published.tensors)
    if published.family == "whisper":
        return
    if names and all(name.endswith("time_state") for name in names):
        raise published.refusal("is an initial state, not a model; load it as a state")
    if "_strategy" in published.config:
        raise published.refusal(
            "is already converted by the rwkv package (it has a _strategy); use the original .pth"
        )
    if published.family or any("time_" in name or name.endswith(".r_k") for name in names):
        for mark, kind in _UNSUPPORTED_VARIANTS.items():
            if any(mark in name for name in names):
                raise published.refusal(f"is {kind}; runner runs plain RWKV 4, 5, 6 and 7")


def _native(published: Published) -> Makers:
    makers = rename(published.tensors.makers, _PREFIXES)
    if "model.embeddings.weight" in makers:
        return _from_fla(rename(makers, _FLA))
    if "embeddings.weight" in makers:
        makers = rename(makers, _TRANSFORMERS)
        if "blocks.0.att.time_mix_x" in makers:  # RWKV-6 under RWKV-5's names
            return rename(makers, _CANDLE_V6)
    return makers


def _from_fla(makers: Makers) -> Makers:
    native: Makers = {}
    for name, make in makers.items():
        if name.endswith(".att.x_x"):  # older files stack the six mixes
            for row, letter in enumerate("rwkvag"):
                native[name[:-1] + letter] = partial(_unstacked_mix, make, row)
        else:
            native[name] = partial(_transposed, make) if _FLA_LOW_RANK.fullmatch(name) else make
    return native


def _transposed(make: Callable[[], Tensor]) -> Tensor:
    return dense(make()).T


def _unstacked_mix(make: Callable[[], Tensor], row: int) -> Tensor:
    values = dense(make()).reshape(-1)
    return values[row * values.size // 6 : (row + 1) * values.size // 6]


def _is_web_rwkv(tensors: Lazy[Tensor]) -> bool:
    """Its converter calls `time_faaaa` `time_first`, and transposes the low-rank matrices."""

    def shape(name: str) -> tuple[int, ...]:
        return tensors[name].shape if name in tensors else ()

    width, bonus = shape("emb.weight")[1:], shape("blocks.0.att.time_first")
    by_channel = "blocks.0.att.ln_x.weight" in tensors and len(bonus) > 1 and bonus[1] > 1
    down = shape("blocks.0.att.w1")
    return by_channel or (len(down) == 2 and down[:1] != width and down[1:] == width)
