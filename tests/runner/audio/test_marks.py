"""Marked sounds come out at their true times, or a warning says that they may not.

RUNNER_TEST_SEEDS=N tries more seeds than the few that every run does.
"""

import io
import os
import re
from functools import cache

import av
import numpy as np
import pytest

from support.media import Trickle, blocks, encoded, warned

RATE, SECONDS = 48000, 9
MARK = 0.2  # seconds of a tone, whose pitch tells which mark it is
MIDDLES = np.arange(0.6, SECONDS - 0.5, 1.1)
# By container: its codec, and whether it stores timestamps.
FORMS = {
    "matroska": ("flac", True),
    "webm": ("libopus", True),
    "mp4": ("aac", True),
    "mpegts": ("mp2", True),
    "flv": ("aac", True),
    "ogg": ("libopus", False),  # only a page has one
    "flac": ("flac", False),
    "mp3": ("libmp3lame", False),
    "adts": ("aac", False),
}
NEAR = 1.2  # seconds from a place that a warning names, since a page or cluster goes as a whole
HARD_SEEDS = [40, 49]  # on a pipe: holes in ADTS that decode, and a join of unlike MPEG-TS files


def pitch(part, mark):
    return 500 + 150 * (part * len(MIDDLES) + mark)


@cache
def marked(part):
    time = np.arange(SECONDS * RATE) / RATE
    samples = np.random.default_rng(part).normal(0, 0.003, len(time))  # so that bytes follow time
    for mark, middle in enumerate(MIDDLES):
        inside = np.abs(time - middle) < MARK / 2
        window = np.cos(np.pi * (time[inside] - middle) / MARK) ** 2
        samples[inside] += 0.5 * window * np.sin(2 * np.pi * pitch(part, mark) * time[inside])
    return samples


def unbroken(found):
    """The blocks, joined wherever there is no jump."""
    start, held = None, []
    for block in found:
        if held and block.start != start + sum(map(len, held)):
            yield start, np.concatenate(held)
            held = []
        start = start if held else block.start
        held.append(block.samples)
    if held:
        yield start, np.concatenate(held)


def heard(found):
    """When each pitch sounds, if it is there in full and clean."""
    hop, size, times = 40, int(MARK * 16000), {}
    for start, samples in unbroken(found):
        samples = np.pad(samples, (size, size + -len(samples) % hop))
        energy = (samples**2).reshape(-1, hop).sum(axis=1)
        energy = np.convolve(energy, np.hanning(size // hop) ** 2, "same")
        is_peak = (energy[1:-1] > np.maximum(energy[:-2], 90)) & (energy[1:-1] >= energy[2:])
        for middle in hop * (1 + np.flatnonzero(is_peak)):
            power = np.abs(np.fft.rfft(samples[middle - size // 2 :][:size])) ** 2
            line = int(power.argmax())
            if power[max(line - 3, 0) : line + 4].sum() > 0.9 * power.sum():
                times[round(line / MARK / 50) * 50] = (start + middle - size) / 16000
    return times


def length(data):
    """Seconds to the end of the sound, by PyAV alone."""
    with av.open(io.BytesIO(data)) as container:
        *_, last = container.decode(audio=0)
        return last.time + last.samples / last.sample_rate - (container.start_time or 0) / 1e6


def make_part(random, container, part):
    """A file with a late start, a gap or lost packets; and its marks' true times."""
    codec, stamped = FORMS[container]
    if not stamped:
        return plain(container, part), MIDDLES
    at, lost = random.choice(MIDDLES) + 0.5, random.uniform(0, SECONDS, random.choice([0, 12]))
    gap = random.choice([0, random.uniform(0.02, 1), random.uniform(1, 900)])
    offset = random.choice([0, random.uniform(0, 20)])

    def retime(time):
        is_lost = (
            time > 0.1
            and np.abs(MIDDLES - time).min() > MARK
            and ((time <= lost) & (lost < time + 0.02)).any()
        )
        return None if is_lost else time + offset + gap * (time > at)

    # Beside a picture an offset is a late start. Without one, it is where the clock begins.
    video = int(container in ("matroska", "mp4", "mpegts") and random.integers(2))
    data = encoded(marked(part), container, codec, video=video, retime=retime)
    return data, MIDDLES + offset * video + gap * (at < MIDDLES)


@cache
def plain(container, part):
    return encoded(marked(part), container, FORMS[container][0])


def damaged(random, data):
    """Overwritten with zeros or noise, or with a stretch cut out, somewhere past the header."""
    start = int(random.uniform(0.15, 0.85) * len(data))
    size = int(random.uniform(0.003, 0.1) * len(data))
    patch = [bytes(size), random.bytes(size), b""][random.integers(3)]
    return data[:start] + patch + data[start + size :]


def places(said):
    """Each stretch that a warning names: its start, its end, and whether times there may be off."""

    def seconds(time):
        return sum(float(part) * 60**power for power, part in enumerate(time.split(":")[::-1]))

    for warning in said:
        for start, end in re.findall(r"(?:at|from) ([\d:]+\.\d)(?: to ([\d:]+\.\d))?", warning):
            lasting = re.search("may be|cut short|cannot be read past", warning)
            yield seconds(start), np.inf if lasting else seconds(end or start), "may be" in warning


@pytest.mark.parametrize("seed", [*range(int(os.environ.get("RUNNER_TEST_SEEDS", 2))), *HARD_SEEDS])
@pytest.mark.parametrize("container", FORMS)
def test_marks_keep_their_times_through_gaps_offsets_joins_and_damage(container, seed):
    random = np.random.default_rng([seed, list(FORMS).index(container)])
    data, truth, before = b"", {}, 0.0
    for part in range(random.integers(1, 3)):
        file, times = make_part(random, container, part)
        truth |= {pitch(part, mark): before + time for mark, time in enumerate(times)}
        before += length(file)
        # MP4 finds everything by its offset, so it is not cut.
        broken = damaged(random, file) if random.integers(2) else file
        data += file if container == "mp4" and len(broken) < len(file) else broken
    start = random.choice([0, random.uniform(0, sorted(truth.values())[3])])
    source = Trickle(data, 30000) if random.integers(3) == 0 else io.BytesIO(data)

    found, said = warned(blocks, source, start=start)
    times, named = heard(found), list(places(said))
    assert len(said) <= 9
    for tone, time in truth.items():
        if time < start + MARK or abs(times.get(tone, np.inf) - time) <= 0.05:
            continue
        at = min(time, times.get(tone, time))
        near = [each for each in named if each[0] - NEAR <= at <= each[1] + NEAR]
        # A mark may be lost in any fault, but moved only at its edge or where that is said.
        if tone in times:
            near = [
                each for each in near if each[2] or min(abs(at - each[0]), abs(at - each[1])) < NEAR
            ]
        assert near, f"the mark of {time:.2f} s came at {times.get(tone)}: {said}"
