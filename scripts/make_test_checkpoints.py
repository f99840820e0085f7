"""Write tests/data/checkpoints: files saved by other libraries, and the logits they compute.

Needs torch, transformers, openai-whisper and rwkv, and nothing of runner's. The weights are the
seeded random ones of tests/support/random_weights.py; most are not stored, only their logits.
"""

import os
import runpy
import tempfile
from pathlib import Path

os.environ["RWKV_V7_ON"] = "1"
os.environ["RWKV_JIT_ON"] = "0"

import numpy as np
import rwkv.model
import torch
import transformers
import whisper.model

TESTS = Path(__file__).resolve().parents[1] / "tests"
OUT = TESTS / "data" / "checkpoints"
RANDOM = runpy.run_path(str(TESTS / "support" / "random_weights.py"))
IDS = torch.tensor([RANDOM["PROMPT"]])
KEPT = 256  # logits a position


def to_torch(tensors):
    return {name: torch.from_numpy(values) for name, values in tensors.items()}


def rwkv_package_logits(version, weights):
    # RWKV_V7_ON hides the class for older versions, so the module is run again without it.
    os.environ["RWKV_V7_ON"] = "0"
    kind = rwkv.model.RWKV if version == "7" else runpy.run_module("rwkv.model")["RWKV"]
    with tempfile.TemporaryDirectory() as folder:
        torch.save(weights, f"{folder}/model.pth")
        model = kind(f"{folder}/model", "cpu fp32")
    rows, state = [], None
    for token in RANDOM["PROMPT"]:
        logits, state = model.forward([token], state)
        rows.append(logits)
    return torch.stack(rows)


def native_rwkv():
    for version in RANDOM["RWKV_VERSIONS"]:
        yield (
            f"rwkv{version}",
            rwkv_package_logits(version, to_torch(RANDOM["random_rwkv"](version))),
        )
    weights = to_torch(RANDOM["random_rwkv"]("7", width=64, vocabulary=64))
    torch.save({name: values.bfloat16() for name, values in weights.items()}, OUT / "rwkv7.pth")
    yield "rwkv7.pth", rwkv_package_logits("7", weights)


def openai_whisper():
    for mel_bins in (80, 128):
        weights = to_torch(RANDOM["random_whisper"](mel_bins=mel_bins))
        dims = whisper.model.ModelDimensions(mel_bins, 1500, 128, 2, 2, 1864, 448, 128, 2, 2)
        model = whisper.model.Whisper(dims)
        weights["encoder.positional_embedding"] = model.encoder.positional_embedding
        model.load_state_dict(weights)
        yield (
            f"whisper{mel_bins}",
            model(torch.from_numpy(RANDOM["random_mel"](mel_bins)).mT, IDS)[0],
        )


def randomised(model):
    """The library's own start is too tame: many terms would not show in the logits."""
    for name, values in model.named_parameters():
        reach = (3 / values.shape[1]) ** 0.5 if values.ndim > 1 and "time_" not in name else 0.5
        centre = 1 if values.ndim == 1 and name.endswith("weight") else 0.5 * ("time_mix" in name)
        values.copy_(values.uniform_(centre - reach, centre + reach).half())
    return model.eval()


def transformers_rwkv():
    config = transformers.RwkvConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=3, intermediate_size=64, rescale_every=2
    )
    model = randomised(transformers.RwkvForCausalLM(config))
    # Saved before it runs, since running rescales the weights in place.
    model.half().save_pretrained(OUT / "transformers-rwkv4", max_shard_size="40KB")
    torch.save(model.state_dict(), OUT / "transformers-rwkv4.bin")
    yield "transformers-rwkv4", model.float()(IDS).logits[0]


def transformers_whisper():
    """Shaped like a distilled model: its decoder is shallower than its encoder."""
    sizes = {"encoder_layers": 2, "decoder_layers": 1, "d_model": 64, "max_target_positions": 32}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_attention_heads": 1, f"{half}_ffn_dim": 32}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=KEPT, decoder_start_token_id=1, begin_suppress_tokens=None, **sizes, **ids
    )
    model = randomised(transformers.WhisperForConditionalGeneration(config))
    model.half().save_pretrained(OUT / "transformers-whisper")
    mel = torch.from_numpy(RANDOM["random_mel"]()).mT
    yield "transformers-whisper", model.float()(mel, decoder_input_ids=IDS).logits[0]


def torch_views():
    """Every way that a tensor can lie in its storage."""
    grid = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "whole": grid,
        "transposed": grid.T,
        "sliced": grid[1:3, ::2],
        "scalar": grid[2, 3],
        "empty": grid[:0],
        "parameter": torch.nn.Parameter(grid.half()),
        "bfloat16": grid.bfloat16(),
        "float64": grid.double(),
        "int64": grid.long(),
    }
    saved = {"dims": {"n_mels": 80, "rates": [0.5, None, True]}, "model_state_dict": tensors}
    for protocol in (2, 4):
        torch.save(saved, OUT / f"views-protocol{protocol}.pt", pickle_protocol=protocol)


def main():
    OUT.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    makers = (native_rwkv, openai_whisper, transformers_rwkv, transformers_whisper)
    with torch.no_grad():
        logits = {name: values[:, :KEPT].numpy() for make in makers for name, values in make()}
    np.savez(OUT / "logits.npz", **logits)
    torch_views()


if __name__ == "__main__":
    main()
