"""Time the stages that hold a whole recording's worth, at a usual size and at ten times that.

    python scripts/scaling.py [--hours 1 10]

No model runs: the talk is made up, at 150 words a minute, by four people in turn. Each measurement
has a process of its own. Exits with 1 if time or memory grows over 1.5 times as fast as the input.
`memory_growth.py` measures the stages that stream.
"""

import argparse
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

from runner import Segment, Transcript, Word
from runner.audio import SAMPLE_RATE
from runner.speech import diarize, script, speakers
from runner.speech.speaker_models import FRAMES

PEOPLE, TURN_S = 4, 5
WORDS_IN_A_TURN, WORD_S = 12, 0.38
ALLOWED_EXCESS = 1.5


def talk(hours: float) -> Transcript:
    """A segment for each turn, of words that are as common as Zipf's law has them."""
    random = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfw"))
    vocabulary = ["".join(random.choice(letters, random.integers(2, 9))) for _ in range(5000)]
    segments = []
    for turn in range(round(hours * 3600 / TURN_S)):
        texts = [f" {vocabulary[rank % 5000]}" for rank in random.zipf(1.2, WORDS_IN_A_TURN)]
        texts[-1] += "."
        starts = (turn * TURN_S + WORD_S * np.arange(WORDS_IN_A_TURN)).tolist()
        words = tuple(Word(t, at, at + WORD_S, 0.9) for t, at in zip(texts, starts, strict=True))
        times = words[0].start, words[-1].end
        segments.append(Segment(turn, 0, *times, "".join(texts), (), 0, -0.2, 1.5, 0, words))
    return Transcript(segments, {"duration": hours * 3600, "language": "en"})


def speaker_turns(hours: float) -> Callable[[], object]:
    random = np.random.default_rng(0)
    voices = np.linalg.qr(random.normal(size=(192, PEOPLE)))[0].T
    one_talks = np.tile(np.array([1, 0], np.float16), (FRAMES, 1))
    windows = []
    for step in range(round(hours * 3600 / (diarize.STEP * diarize.FRAME_SECONDS))):
        pieces = []
        for frames in np.array_split(np.arange(FRAMES, dtype=np.int16), 5):
            second = (step * diarize.STEP + int(frames[0])) * diarize.FRAME_SECONDS
            voice = voices[int(second / TURN_S) % PEOPLE] + random.normal(0, 0.03, 192)
            unit = (voice / np.linalg.norm(voice)).astype(np.float16)
            pieces.append(diarize.Excerpt(frames, 2.0, unit))
        windows.append(diarize.EmbeddedWindow(step, pieces, one_talks))
    segments = talk(hours).segments

    def work() -> object:
        turns = diarize.find_turns(windows, (1, 100), 0, round(hours * 3600 * SAMPLE_RATE))
        timeline = speakers.Timeline(turns)
        return [speakers.speakers_of(each.words, timeline.around(each)) for each in segments]

    return work


def script_alignment(hours: float) -> Callable[[], object]:
    """One word in ten is misheard, and one line in fifty is not in the script."""
    heard, random = talk(hours), np.random.default_rng(1)
    lines = [
        "".join(word.word[::-1] + " " if random.random() < 0.1 else word.word for word in s.words)
        for s in heard.segments
        if s.id % 50
    ]
    return lambda: script.time_script(script.read_script("\n".join(lines)), heard)


def broadcast_subtitles(hours: float) -> Callable[[], object]:
    """With one speaker, so that no change of speaker ends a cue."""
    segments = [replace(each, speaker="SPEAKER_00") for each in talk(hours).segments]
    return lambda: Transcript(segments).render("srt", broadcast=True)


def measure(stage: Callable[[float], Callable[[], object]], hours: float) -> tuple[float, float]:
    """CPU seconds, and the peak MB that it allocates beyond its input."""
    warnings.simplefilter("ignore")
    work = stage(hours)
    began = time.process_time()
    work()
    seconds = time.process_time() - began
    tracemalloc.start()  # which slows it, hence a second run
    work()
    return seconds, tracemalloc.get_traced_memory()[1] / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hours", type=float, nargs=2, default=[1, 10])
    sizes = sorted(parser.parse_args().hours)
    print("stage                 hours   CPU s  peak MB")
    growths = []
    for stage in (speaker_turns, script_alignment, broadcast_subtitles):
        costs = []
        for hours in sizes:
            with ProcessPoolExecutor(1) as process:
                costs.append(cost := process.submit(measure, stage, hours).result())
            name = stage.__name__.replace("_", " ")
            print(f"{name:20} {hours:6g} {cost[0]:7.2f} {cost[1]:8.0f}", flush=True)
        growths += [large / small for small, large in zip(*costs, strict=True)]
    return int(max(growths) > ALLOWED_EXCESS * sizes[1] / sizes[0])


if __name__ == "__main__":
    sys.exit(main())
