"""A stand-in for the model, for testing all that surrounds it. The audio is really read.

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

import runner
from runner.audio import AudioOptions, open_audio
from runner.cli import main
from runner.models.whisper.segments import Segment, Word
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
    model, backend, precision = "scripted", "none", "float32"

    def __init__(self):
        self.loads = 0
        self.heard = []  # the level of each window decoded
        self.faults = {}  # level: what to raise there, or to call
        self.options = None

    def load(self, **_):
        self.loads += 1
        return self

    def transcribe(self, source, raw_rate=None, **options):
        self.options = options
        result = SimpleNamespace(language="en", duration=None, position=0.0, timings={})
        result._windows = lambda resume: self._windows(source, raw_rate, result, resume)
        return result

    def _windows(self, source, raw_rate, result, resume):
        with open_audio(source, AudioOptions(raw_rate=raw_rate)) as audio:
            result.duration = audio.duration
            for second, samples in enumerate(_seconds(audio)):
                result.position = second + len(samples) / 16000
                if resume is None or second > resume["second"]:
                    yield self._hear(second, result.position, samples), {"second": second}
        result.duration = result.position

    def _hear(self, second, end, samples):
        level = round(100 * float(np.abs(samples).max()))
        if fault := self.faults.get(level):
            if isinstance(fault, BaseException):
                raise fault
            fault()
        self.heard.append(level)
        middle = (second + end) / 2
        words = Word(" Level", second, middle, 0.5), Word(f" {level}.", middle, end, 0.25)
        timed = words if self.options["word_timestamps"] else None
        fields = second, second * 100, second, end, f" Level {level}.", (level,), 0, -0.5, 1, 0
        return [Segment(*fields, timed)] if level else []


def _seconds(blocks):
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) >= 16000:
            yield held[:16000]
            held = held[16000:]
    if len(held):
        yield held


def _stall():
    print("stalled", file=sys.stderr, flush=True)
    for _ in range(1200):  # Python 3.15 sleeps through a signal that came just before
        time.sleep(0.1)


if __name__ == "__main__":
    scripted = ScriptedWhisper()
    scripted.faults[int(os.environ["STALL_AT"])] = _stall
    runner.load_whisper = scripted.load
    main()
