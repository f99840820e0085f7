"""A stand-in for the model and the pipeline, to test what surrounds them. The audio is real.

Each second is a window, and one that is not silent gives a segment naming its loudest sample.
Run as a module, this is the `runner` command with the stand-in in place.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from runner.backends.cpu import Cpu
from runner.cli import main
from runner.engine import whisper
from runner.speech import scheduler, transcriber
from runner.speech.language import Language
from runner.speech.model import WhisperModel
from runner.speech.progress import WindowResult
from runner.speech.tasks import Future
from runner.transcripts.segments import Segment, Word
from support import ROOT, python_path
from support.media import wav


def levels(*percents):
    """A second of audio for each number, which is heard as "Level N."."""
    return np.repeat(np.array(percents) / 100, 16000)


def record(name, *percents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(wav(levels(*percents)))
    return name


def written(folder):
    """The text of every file below a folder, but for journals."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    kept = (path for path in files if path.suffix != ".journal")
    return {str(path.relative_to(folder)): path.read_text() for path in kept}


def start_scripted(*arguments, stall_at=-1, **options):
    """`runner whisper` in a process of its own, which says "stalled" on reaching that level."""
    environment = os.environ | {
        "PYTHONPATH": python_path(ROOT / "tests"),
        "STALL_AT": str(stall_at),
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", __name__, "whisper", *arguments]
    return subprocess.Popen(command, env=environment | {"TERM": "xterm"}, **pipes | options)


def said(*percents):
    return "".join(f"Level {percent}.\n" for percent in percents)


class ScriptedWhisper:
    def __init__(self):
        self.loads = 0
        self.heard = []  # the level of each window decoded
        self.faults = {}  # level: what to raise there, or to call
        self.options = None

    def install(self, patch=setattr):
        patch(WhisperModel, "load", self.load)
        patch(scheduler, "time", SimpleNamespace(perf_counter=float))  # equal runs, equal timings
        patch(whisper, "time", SimpleNamespace(perf_counter=float))
        patch(transcriber, "transcribe_speech", self._windows)
        patch(transcriber, "transcribe_in_order", self._windows)

    def load(self, *_, **__):
        self.loads += 1
        backend = type("Scripted", (Cpu,), {"name": "none"})()
        network = SimpleNamespace(
            backend=backend,
            encoder=SimpleNamespace(mel_bins=80),
            decoder=SimpleNamespace(step=print),
        )
        return SimpleNamespace(
            name="scripted",
            offline=False,
            backend=backend,
            network=network,
            tokenizer=SimpleNamespace(multilingual=True, pieces=lambda tokens: ["?"] * len(tokens)),
            resolved=lambda options: options,
            default_batch_size=8,
            reads_ahead=False,
            load_s=0.0,
        )

    def _windows(self, context, buffer, progress):
        self.options, start = context.options, progress.position
        while len(samples := buffer.read(start, start + 16000)):
            end = start + len(samples)
            segments = self._decode(start / 16000, end / 16000, samples)
            yield Future.of(WindowResult(end, segments, [(Language("en"), len(segments))]))
            start = end

    def _decode(self, second, end, samples):
        level = round(100 * float(np.abs(samples).max()))
        if fault := self.faults.get(level):
            if isinstance(fault, BaseException):
                raise fault
            fault()
        self.heard.append(level)
        middle = (second + end) / 2
        words = Word(" Level", second, middle, 0.5), Word(f" {level}.", middle, end, 0.25)
        timed = words if self.options.word_timestamps else None
        fields = 0, round(second * 100), second, end, f" Level {level}.", (level,), 0, -0.5, 1, 0
        return [Segment(*fields, timed)] if level else []


def _stall():
    print("stalled", file=sys.stderr, flush=True)
    for _ in range(1200):  # Python 3.15 sleeps through a signal that came just before
        time.sleep(0.1)


if __name__ == "__main__":
    scripted = ScriptedWhisper()
    scripted.faults[int(os.environ["STALL_AT"])] = _stall
    scripted.install()
    main()
