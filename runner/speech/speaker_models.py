"""The two ONNX models that diarisation runs, on the CPU whatever the backend."""

import hashlib
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.errors import BackendError, ModelError
from runner.speech.buffer import Floats
from runner.speech.fbank import BINS
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.weights import hub

WINDOW = 160_000  # samples that the segmentation model takes: 10 s
FRAMES = 589  # that it gives
FRAME_HOP = 270  # samples
FRAME_CENTRE = 495  # the sample that the first frame is about

# Which of a window's three local speakers talk, in each of the model's classes.
_POWERSET = np.array([[0, 0, 0], *np.eye(3), [1, 1, 0], [1, 0, 1], [0, 1, 1]], bool)
_MAX_THREADS = 8  # each takes memory for a window
_LEAST_EMBEDDED = 30  # filter-bank frames; fewer are repeated


class Pinned(NamedTuple):
    repo: str
    file: str
    commit: str
    sha256: str

    def fetch(self, offline: bool) -> Path:
        path = hub.Snapshot(self.repo, self.commit, offline).fetch(self.file)
        if hashlib.sha256(path.read_bytes()).hexdigest() != self.sha256:
            raise ModelError(f"{path.resolve()} has the wrong checksum; delete it and run again")
        return path


SEGMENTATION = Pinned(
    "onnx-community/pyannote-segmentation-3.0",
    "onnx/model.onnx",
    "733a93b6473d019a773298e08cefa686894b1854",
    "057ee564753071c0b09b5b611648b50ac188d50846bff5f01e9f7bbf1591ea25",
)
EMBEDDING = Pinned(
    "csukuangfj/speaker-embedding-models",
    "3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx",
    "0743f301363dec56491a490f6d6cbc9d67f9a3bf",
    "aa3cfc16963a10586a9393f5035d6d6b57e98d358b347f80c2a30bf4f00ceba2",
)


class SpeakerModels:
    """`name` is an embedder's file or REPO:FILE, or a folder with both models."""

    def __init__(self, name: str | None, offline: bool, threads: int) -> None:
        self.threads = min(threads, _MAX_THREADS)  # that may call them at once
        runtime = _onnxruntime()
        embedding, segmentation = _locate(name, offline)
        self._embedder = _Session(runtime, embedding)
        self._embedder.expect((1, 200, BINS), 2, "a speaker embedder that takes filter banks")
        self._segmenter = _Session(runtime, segmentation)
        self._segmenter.expect((1, 1, WINDOW), 3, "pyannote's segmentation 3.0", (FRAMES, 7))

    def segment(self, samples: Floats) -> tuple[NDArray[np.bool_], Floats]:
        """For WINDOW samples: whether each local speaker talks in each frame, as (FRAMES, 3); and
        the probabilities that at least one and that two do, as (FRAMES, 2).
        """
        logits = self._segmenter(samples[None, None])[0]
        classes = np.exp(logits - logits.max(axis=1, keepdims=True))
        classes /= classes.sum(axis=1, keepdims=True)
        voices = np.stack([classes[:, 1:].sum(axis=1), classes[:, 4:].sum(axis=1)], axis=1)
        return _POWERSET[logits.argmax(axis=1)], voices

    def embed(self, features: Floats) -> Floats:
        """A unit vector for the voice in (frames, BINS) filter banks."""
        features = np.resize(features, (max(len(features), _LEAST_EMBEDDED), BINS))
        vector = np.nan_to_num(self._embedder((features - features.mean(axis=0))[None])[0])
        return np.asarray(vector / max(np.linalg.norm(vector), 1e-9), np.float32)


_loaded = lru_cache(1)(SpeakerModels)


def speaker_models(whisper: WhisperModel, options: SpeechOptions) -> SpeakerModels:
    """Those that go with a transcription. They stay loaded for the next."""
    name = None if options.speaker_model is None else os.fspath(options.speaker_model)
    return _loaded(name, whisper.offline, whisper.backend.threads)


class _Session:
    def __init__(self, runtime: Any, path: Path) -> None:
        self._path = path
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # a window for each thread wastes less
        options.log_severity_level = 4  # errors are raised, and need not be logged too
        options.enable_mem_pattern = False  # it would keep a plan for every length of piece
        try:
            # From bytes, a model cannot name other files to read.
            data = path.read_bytes()
            self._session = runtime.InferenceSession(data, options, ["CPUExecutionProvider"])
        except Exception as error:  # the library raises nothing narrower
            reason = getattr(error, "strerror", None) or "it is not a whole ONNX model"
            raise ModelError(f"cannot read the speaker model {path}: {reason}") from error

    def __call__(self, batch: Floats) -> Floats:
        inputs = {self._session.get_inputs()[0].name: batch}
        return np.asarray(self._session.run(None, inputs)[0])

    def expect(
        self, shape: tuple[int, ...], axes: int, kind: str, sizes: tuple[int, ...] = ()
    ) -> None:
        """Try it, so that another kind of model is refused before any work."""
        try:
            found = self(np.zeros(shape, np.float32)).shape
        except Exception as error:
            raise ModelError(f"{self._path} is not {kind}") from error
        if len(found) != axes or (sizes and found[1:] != sizes):
            raise ModelError(f"{self._path} is not {kind}")


def _onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # 1.29 and later report usage otherwise
    try:
        import onnxruntime
    except ImportError as error:
        raise BackendError(
            "telling speakers apart needs the optional onnxruntime, on Python up to 3.14.\n"
            f"In your clone of runner, run: {sys.executable} -m pip install '.[speakers]'"
        ) from error
    return onnxruntime


def _locate(name: str | None, offline: bool) -> tuple[Path, Path]:
    """The embedder and the segmentation model."""
    if name is None:
        try:
            embedding = EMBEDDING.fetch(offline)
        except ModelError as error:
            cause = str(error).splitlines()[0]
            raise ModelError(
                f"{cause}\nThat is the default speaker model; a copy can be named in its place."
            ) from error
        return embedding, SEGMENTATION.fetch(offline)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's form raises on odd names
    if os.path.isdir(path):  # noqa: PTH112
        return path / "embedding.onnx", path / "segmentation.onnx"
    repo, _, file = name.partition(":")
    if not os.path.exists(path):  # noqa: PTH110
        if not (hub.REPO_ID.fullmatch(repo) and hub.is_inside(file)):
            raise ModelError(f"cannot find the speaker model {name}; give a path or REPO:FILE")
        path = hub.fetch_any((repo,), file, offline)
    return path, SEGMENTATION.fetch(offline)
