"""Writes tests/data/checkpoints/tuned.json: the `rwkv` package's tokens from a tuned state.

Needs torch and rwkv, and not runner.
"""

import importlib
import json
import os
import runpy
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SHARED = runpy.run_path(str(ROOT / "tests/support/random_weights.py"))


def greedy_tokens(version: str, folder: Path) -> list[int]:
    os.environ |= {"RWKV_V7_ON": str(int(version == "7")), "RWKV_JIT_ON": "0"}
    package = importlib.reload(importlib.import_module("rwkv.model"))
    tuned = SHARED["random_time_states"]()
    # The package reads `time_state` from a checkpoint of RWKV 5 or 6. RWKV-7 is given its state,
    # as RWKV Runner does it.
    weights = SHARED["random_rwkv"](version) | ({} if version == "7" else tuned)
    torch.save({name: torch.tensor(array) for name, array in weights.items()}, folder / "m.pth")
    model, state = package.RWKV(str(folder / "m"), "cpu fp32"), None
    if version == "7":
        shift = torch.zeros(weights["emb.weight"].shape[1])
        state = [part for each in tuned.values() for part in (shift, torch.tensor(each), shift)]
    tokens, ids = [], SHARED["PROMPT"]
    for _ in range(12):
        logits, state = model.forward(ids, state)
        tokens += (ids := [int(logits.argmax())])
    return tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tokens = {version: greedy_tokens(version, Path(folder)) for version in ("5.2", "6", "7")}
    (ROOT / "tests/data/checkpoints/tuned.json").write_text(json.dumps(tokens) + "\n")
