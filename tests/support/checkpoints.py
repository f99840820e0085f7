"""Writing tiny checkpoints as each publisher would, and running the networks on them."""

import json
import pickle
import struct
import zipfile

import ml_dtypes
import numpy as np

from runner.backends import open_backend
from runner.engine.whisper import EncodedWindow, WhisperEngine, WhisperRequest
from runner.models.builder import Builder
from runner.models.rwkv.network import RwkvNetwork
from runner.models.whisper.network import WhisperNetwork
from runner.weights import safetensors
from support import ROOT
from support.random_weights import PROMPT, random_mel, random_whisper

DATA = ROOT / "tests" / "data" / "checkpoints"


def expected_logits(name):
    """What another implementation computed; see scripts/make_test_checkpoints.py."""
    with np.load(DATA / "logits.npz") as stored:
        return stored[name]


def rwkv_logits(tensors, backend=None):
    """After each token of PROMPT."""
    network = RwkvNetwork(Builder(tensors, backend or open_backend("cpu")))
    features, _ = network(np.array([PROMPT]), network.new_state())
    return np.array(network.logits(features))[0]


def whisper_logits(tensors, backend=None):
    """After each token of PROMPT, given `random_mel`."""
    network = WhisperNetwork(Builder(tensors, backend or open_backend("cpu")))
    request = WhisperRequest(EncodedWindow(random_mel(network.encoder.mel_bins)[0]), PROMPT)
    reported = []
    request.report_logits(range(len(PROMPT)), reported.append)
    WhisperEngine(network, 1, 1).run(request)
    return np.concatenate(reported)


def whisper_tokenizer(vocabulary=1864, languages=("en", "de", "ja")):
    """tokenizer.json for a tiny Whisper: every byte, filler words, then the special tokens."""
    tasks = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
    times = [f"{step / 50:.2f}" for step in range(1501)]
    names = ["endoftext", "startoftranscript", *languages, *tasks, *times]
    words = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    words += [f"Ġw{index}" for index in range(vocabulary - len(names) - len(words))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": len(words) + index, "content": f"<|{name}|>", "special": name not in times, **flags}
        for index, name in enumerate(names)
    ]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {word: i for i, word in enumerate(words)}, "merges": []}
    parts = {"added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    return json.dumps({"version": "1.0", **parts}).encode()


def write_whisper(folder, **sizes):
    """A folder for `--model`: `random_whisper(**sizes)` and a tokenizer that fits."""
    tensors = random_whisper(**sizes)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.write(folder / "model.safetensors", tensors)
    vocabulary = len(tensors["decoder.token_embedding.weight"])
    (folder / "tokenizer.json").write_bytes(whisper_tokenizer(vocabulary))
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def write_torch(path, value, pickled=None):
    """`value`, a nest of dicts and arrays, in `torch.save`'s format; or `pickled` as it is."""
    storages = []
    kinds = {np.float32: "Float", np.float16: "Half", ml_dtypes.bfloat16: "BFloat16"}

    def dump(item):
        if isinstance(item, dict):
            return b"}(" + b"".join(dump(k) + dump(v) for k, v in item.items()) + b"u"
        if isinstance(item, str):
            return b"X" + struct.pack("<I", len(item.encode())) + item.encode()
        if not isinstance(item, np.ndarray):
            return pickle.dumps(item, 2)[2:-1]
        item = np.ascontiguousarray(item)
        kind = f"ctorch\n{kinds[item.dtype.type]}Storage\n".encode()
        storage = dump("storage") + kind + dump(str(len(storages))) + dump("cpu") + dump(item.size)
        storages.append(item.tobytes())
        layout = dump(0) + dump(item.shape) + dump(tuple(s // item.itemsize for s in item.strides))
        return b"ctorch._utils\n_rebuild_tensor_v2\n((" + storage + b"tQ" + layout + b"\x89}tR"

    index = b"\x80\2" + dump(value) + b"."
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled or index)
        for key, data in enumerate(storages):
            archive.writestr(f"archive/data/{key}", data)
    return path
