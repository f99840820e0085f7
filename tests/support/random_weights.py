"""Seeded weights for tiny models. Only NumPy is needed, so the reference scripts share them.

Every value is exact in float16 and in bfloat16, and large enough that each term moves the logits.
"""

import numpy as np

RWKV_VERSIONS = ("4", "5.0", "5.1", "5.2", "6", "7")  # 5.0 has no gate; 5.2 a decay a channel
PROMPT = [5, 62, 17, 17, 0, 41, 33, 8, 63, 29, 5, 50]  # the ids that stored logits follow


class _Weights(dict):
    def __init__(self, seed):
        self.random = np.random.RandomState(seed)  # the one generator whose stream never changes

    def put(self, name, shape, low, high):
        step = 2.0 ** np.ceil(np.log2(max(-low, high))) / 128
        levels = np.rint(self.random.uniform(low, high, shape) / step)
        self[name] = (levels * step).astype(np.float32)

    def matrix(self, name, *shape, inputs=None):
        reach = (3 / (inputs or shape[-1])) ** 0.5
        self.put(name, shape, -reach, reach)

    def norm(self, name, width):
        self.put(f"{name}.weight", width, 0.6, 1.4)
        self.put(f"{name}.bias", width, -0.2, 0.2)


def random_rwkv(version="7", *, width=128, head_size=64, layers=2, vocabulary=256, seed=0):
    """float32 tensors under BlinkDL's names."""
    weights = _Weights(seed)
    weights.put("emb.weight", (vocabulary, width), -1, 1)
    weights.norm("blocks.0.ln0", width)
    for layer in range(layers):
        block = f"blocks.{layer}"
        weights.norm(f"{block}.ln1", width)
        weights.norm(f"{block}.ln2", width)
        _time_mix(weights, f"{block}.att", version, width, (width // head_size, head_size))
        mixes = {"7": ["x_k"], "6": ["time_maa_k", "time_maa_r"]}
        for mix in mixes.get(version, ["time_mix_k", "time_mix_r"]):
            weights.put(f"{block}.ffn.{mix}", (1, 1, width), 0, 1)
        weights.matrix(f"{block}.ffn.key.weight", 2 * width, width)
        weights.matrix(f"{block}.ffn.value.weight", width, 2 * width)
        if version != "7":
            weights.matrix(f"{block}.ffn.receptance.weight", width, width)
    weights.norm("ln_out", width)
    weights.matrix("head.weight", vocabulary, width)
    return dict(weights)


def _time_mix(weights, att, version, width, heads):
    row, gated = (1, 1, width), version in ("5.1", "5.2", "6")
    for name in ("receptance", "key", "value", "output", *["gate"] * gated):
        weights.matrix(f"{att}.{name}.weight", width, width)
    if version != "4":
        weights.norm(f"{att}.ln_x", width)
    if version == "7":
        for name in ("x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "k_k", "k_a"):
            weights.put(f"{att}.{name}", row, 0, 1)
        weights.put(f"{att}.r_k", heads, -0.2, 0.2)
        for letter, rank in {"w": 16, "a": 16, "v": 8, "g": 24}.items():
            weights.matrix(f"{att}.{letter}1", width, rank, inputs=width)
            weights.matrix(f"{att}.{letter}2", rank, width, inputs=rank)
            if letter != "g":
                weights.put(f"{att}.{letter}0", row, -2, 1)
    elif version == "6":
        for letter in "xwkvrg":
            weights.put(f"{att}.time_maa_{letter}", row, 0, 1)
        weights.matrix(f"{att}.time_maa_w1", width, 5 * 8, inputs=width)
        weights.put(f"{att}.time_maa_w2", (5, 8, width), -0.2, 0.2)
        weights.put(f"{att}.time_decay", row, -4, 0)
        weights.matrix(f"{att}.time_decay_w1", width, 16, inputs=width)
        weights.matrix(f"{att}.time_decay_w2", 16, width, inputs=16)
        weights.put(f"{att}.time_faaaa", heads, -1, 1)
    else:
        for letter in "kvrg" if gated else "kvr":
            weights.put(f"{att}.time_mix_{letter}", row, 0, 1)
        shape = {"4": width, "5.2": heads}.get(version, heads[0])
        weights.put(f"{att}.time_decay", shape, -4, 0)
        weights.put(f"{att}.{'time_faaaa' if version == '5.2' else 'time_first'}", shape, -1, 1)


def in_mlx_layout(tensors):
    """Whisper's tensors, from OpenAI's names and shapes to MLX's, which the network takes."""
    return {
        name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"): (
            tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor
        )
        for name, tensor in tensors.items()
    }


def random_whisper(*, width=128, layers=2, mel_bins=80, vocabulary=1864, seed=0):
    """float32 tensors as OpenAI names and shapes them, less the encoder's fixed positions."""
    weights = _Weights(seed)

    def linear(name, outputs, inputs):
        weights.matrix(f"{name}.weight", outputs, inputs)
        if not name.endswith(".key"):
            weights.put(f"{name}.bias", outputs, -0.2, 0.2)

    for name, inputs in (("conv1", mel_bins), ("conv2", width)):
        weights.matrix(f"encoder.{name}.weight", width, inputs, 3, inputs=inputs)
        weights.put(f"encoder.{name}.bias", width, -0.2, 0.2)
    for half, attentions in (("encoder", ["attn"]), ("decoder", ["attn", "cross_attn"])):
        for block in (f"{half}.blocks.{layer}" for layer in range(layers)):
            for attention in attentions:
                weights.norm(f"{block}.{attention}_ln", width)
                for name in ("query", "key", "value", "out"):
                    linear(f"{block}.{attention}.{name}", width, width)
            weights.norm(f"{block}.mlp_ln", width)
            linear(f"{block}.mlp.0", 4 * width, width)
            linear(f"{block}.mlp.2", width, 4 * width)
    weights.norm("encoder.ln_post", width)
    weights.norm("decoder.ln", width)
    weights.matrix("decoder.token_embedding.weight", vocabulary, width)
    weights.put("decoder.positional_embedding", (448, width), -0.5, 0.5)
    return dict(weights)


def random_mel(mel_bins=80):
    """One window: (1, 3000, mel bins)."""
    return np.random.RandomState(1).uniform(-1, 1, (1, 3000, mel_bins)).astype(np.float32)


def random_time_states(layers=2, heads=2, size=64):
    """What state tuning saves for `random_rwkv`."""
    weights = _Weights(1)
    for layer in range(layers):
        weights.put(f"blocks.{layer}.att.time_state", (heads, size, size), -2, 2)
    return dict(weights)
