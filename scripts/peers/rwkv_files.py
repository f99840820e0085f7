"""RWKV-7 at published sizes with random weights, for runner and for llama.cpp.

The text that they make is noise. Speed depends on their values in one way: as in `demo` and other
trained models, seven in eight of the channel mix's squared ReLUs are made to be zero.
"""

import ctypes
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from runner.weights import safetensors

SIZES = {"0.1B": (12, 768), "0.4B": (24, 1024)}  # blocks, width
_RANKS = {"w": 64, "a": 64, "v": 32, "g": 128}
_VOCABULARY = 65536


def for_runner(size: str, folder: Path) -> Path:
    path = folder / f"rwkv7-{size}-sparse.safetensors"
    if not path.exists():
        random = np.random.default_rng(0)
        tensors = {}
        for name, _, shape in _tensors(*SIZES[size]):
            values = random.random(shape, np.float32)
            if len(shape) == 2:  # a matrix, scaled so that activations stay near 1
                values = (values - 0.5) * (6 / SIZES[size][1]) ** 0.5
            if name.endswith(("ln2.weight", "ln2.bias")):
                values = np.ones(shape)  # the channel mix's inputs: 1, give or take 1
            elif name.endswith("ffn.key.weight"):  # and every key's mean 1.15 deviations below 0
                values -= values.mean(axis=1, keepdims=True) + 0.7 / shape[1]
            tensors[name] = values.astype(ml_dtypes.bfloat16)
        safetensors.write(path, tensors, {})
    return path


def for_llama_cpp(size: str, kind: str, folder: Path) -> Path:
    path = folder / f"rwkv7-{size}-sparse-{kind}.gguf"
    if path.exists():
        return path
    if kind == "F16":
        _write_gguf(safetensors.read(for_runner(size, folder))[0], *SIZES[size], path)
    else:
        import llama_cpp

        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
        source = for_llama_cpp(size, "F16", folder)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
            raise SystemExit(f"llama.cpp could not make {path}")
    return path


def _tensors(blocks: int, width: int):
    """(BlinkDL's name, GGUF's name or None if it is stored stacked, shape)."""
    norms = {"blocks.0.ln0": "token_embd_norm", "ln_out": "output_norm"}
    yield "emb.weight", "token_embd.weight", (_VOCABULARY, width)
    yield "head.weight", "output.weight", (_VOCABULARY, width)
    for index in range(blocks):
        ours, theirs = f"blocks.{index}.", f"blk.{index}."
        for name, other in [
            ("ln1", "attn_norm"),
            ("ln2", "attn_norm_2"),
            ("att.ln_x", "time_mix_ln"),
        ]:
            norms[ours + name] = theirs + other
        shapes = dict.fromkeys(["w0", "a0", "v0", "k_k", "k_a"], (width,))
        shapes["r_k"] = (width // 64, 64)
        for letter, rank in _RANKS.items():
            # llama.cpp gives the first block's unused `v` matrices the rank of `a`.
            rank = _RANKS["a"] if (index, letter) == (0, "v") else rank
            shapes |= {f"{letter}1": (width, rank), f"{letter}2": (rank, width)}
        for name, shape in shapes.items():
            yield f"{ours}att.{name}", f"{theirs}time_mix_{name}.weight", shape
        for name in ("receptance", "key", "value", "output"):
            yield f"{ours}att.{name}.weight", f"{theirs}time_mix_{name}.weight", (width, width)
        for letter in "rwkvag":
            yield f"{ours}att.x_{letter}", None, (1, 1, width)
        yield f"{ours}ffn.x_k", f"{theirs}channel_mix_lerp_k.weight", (width,)
        yield f"{ours}ffn.key.weight", f"{theirs}channel_mix_key.weight", (4 * width, width)
        yield f"{ours}ffn.value.weight", f"{theirs}channel_mix_value.weight", (width, 4 * width)
    for name, other in norms.items():
        for part in ("weight", "bias"):
            yield f"{name}.{part}", f"{other}.{part}", (width,)


def _write_gguf(tensors, blocks: int, width: int, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "rwkv7")
    sizes = {
        "block_count": blocks,
        "context_length": 2048,
        "embedding_length": width,
        "feed_forward_length": 4 * width,
        "vocab_size": _VOCABULARY,
        "wkv.head_size": 64,
        "attention.head_count": 0,
        "attention.decay_lora_rank": _RANKS["w"],
        "attention.iclr_lora_rank": _RANKS["a"],
        "attention.value_residual_mix_lora_rank": _RANKS["v"],
        "attention.gate_lora_rank": _RANKS["g"],
    }
    for key, value in sizes.items():
        writer.add_uint32(f"rwkv7.{key}", value)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("none")  # it is fed ids
    for name, other, _ in _tensors(blocks, width):
        if other:
            values = tensors[name].reshape(-1) if name.endswith("r_k") else tensors[name]
            values = values.T if name[-1] in "12" else values
            # As in llama.cpp's converter, vectors and the decay's matrices stay in 32 bits.
            narrow = values.ndim == 2 and name[-2:] not in ("w1", "w2")
            writer.add_tensor(other, values.astype(np.float16 if narrow else np.float32, order="C"))
    for index in range(blocks):
        mixes = np.stack([tensors[f"blocks.{index}.att.x_{letter}"] for letter in "rwkvag"])
        writer.add_tensor(f"blk.{index}.time_mix_lerp_fused.weight", mixes.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
