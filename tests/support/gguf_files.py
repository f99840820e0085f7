"""Writes RWKV 6 and 7 as llama.cpp's converter lays them out."""

import re

import gguf
import numpy as np

Kind = gguf.GGMLQuantizationType
_OUTER = {"emb": "token_embd", "blocks.0.ln0": "token_embd_norm", "ln_out": "output_norm"}
_OUTER |= {"head": "output"}
_INNER = {"ln1": "attn_norm", "ln2": "attn_norm_2", "att.ln_x": "time_mix_ln"}
_INNER |= {"att.time_faaaa": "time_mix_first", "att.time_decay": "time_mix_decay"}
LARGE = re.compile(r"(emb|head|.*\.(receptance|key|value|output|gate))\.weight")


def _name(native):
    stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", native).groups()
    if stem in _OUTER:
        return _OUTER[stem] + suffix
    _, block, part = stem.split(".", 2)
    usual = re.sub(r"\.(x|time_maa)_(?=[a-z]$)", ".lerp_", part)
    usual = usual.replace("time_maa_", "").replace("time_decay", "decay")
    usual = usual.replace("att.", "time_mix_").replace("ffn.", "channel_mix_")
    return f"blk.{block}.{_INNER.get(part, usual)}{suffix or '.weight'}"


def write_gguf(path, weights, kind=Kind.F32, head=None, halved_every=0, pieces=None, name="tiny"):
    """Returns the weights as rounding left them."""
    seven = "blocks.0.att.r_k" in weights
    writer, rounded = gguf.GGUFWriter(path, "rwkv7" if seven else "rwkv6"), dict(weights)
    _describe(writer, weights, seven, halved_every, name)
    _add_vocabulary(writer, pieces, len(weights["emb.weight"]))
    prefix, letters = ("x_", "rwkvag") if seven else ("time_maa_", "wkvrg")
    for native, values in weights.items():
        if LARGE.fullmatch(native):
            own = head if native == "head.weight" and head else kind
            halved = halved_every and native.endswith(("att.output.weight", "ffn.value.weight"))
            factor = 2 ** (int(native.split(".")[1]) // halved_every) if halved else 1
            stored = gguf.quantize(values / factor, own)
            rounded[native] = gguf.dequantize(stored, own) * factor
            writer.add_tensor(_name(native), stored, raw_dtype=own)
        elif native.endswith(f"att.{prefix}{letters[0]}"):
            fused = np.stack([weights[native[:-1] + letter] for letter in letters])
            writer.add_tensor(_name(native).replace(f"lerp_{letters[0]}", "lerp_fused"), fused)
        elif not re.search(rf"att\.{prefix}[{letters}]$", native):
            low_rank = re.search(r"att\.\w*[12]$", native)
            shaped = values.swapaxes(-1, -2) if low_rank else values.reshape(-1)
            shaped = values if native.endswith("faaaa") else shaped
            writer.add_tensor(_name(native), np.ascontiguousarray(shaped))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded


def _describe(writer, weights, seven, halved_every, name):
    def rank(tensor):
        return weights[f"blocks.0.att.{tensor}"].shape[-2]

    writer.add_name(name)
    writer.add_context_length(1 << 20)
    writer.add_block_count(sum(key.endswith("ln1.bias") for key in weights))
    writer.add_embedding_length(weights["emb.weight"].shape[1])
    writer.add_feed_forward_length(len(weights["blocks.0.ffn.key.weight"]))
    writer.add_layer_norm_eps(1e-5)
    writer.add_head_count(0)
    writer.add_wkv_head_size(weights[f"blocks.0.att.{'r_k' if seven else 'time_faaaa'}"].shape[1])
    if seven:
        writer.add_decay_lora_rank(rank("w2"))
        writer.add_iclr_lora_rank(rank("a2"))
        writer.add_value_residual_mix_lora_rank(rank("v2"))
        writer.add_gate_lora_rank(rank("g2"))
    else:
        writer.add_rescale_every_n_layers(halved_every)
        writer.add_time_mix_extra_dim(rank("time_maa_w2"))
        writer.add_time_decay_extra_dim(rank("time_decay_w2"))


def _add_vocabulary(writer, pieces, rows):
    if pieces:
        unused = rows - len(pieces)
        writer.add_tokenizer_model("rwkv")
        spelled = [repr(piece)[2:-1].encode() for piece in pieces[1:]]
        writer.add_token_list([b"<s>", *spelled, *(b"[PAD%d]" % n for n in range(unused))])
        writer.add_token_types([3] + [1] * len(spelled) + [5] * unused)
        writer.add_chat_template("rwkv-world")
