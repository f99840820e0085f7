import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from runner.speech.buffer import SampleBuffer
from runner.speech.mel import encoder_input, filters, loudest_values, read_frames
from support.speech import blocks_of, hiss, read

# openai-whisper 20250625 on samples/hello.wav: frame 300, at each quarter of the bins.
OPENAI = {
    80: [-0.242481, -0.131442, -0.130677, -0.010670],
    128: [-0.318241, -0.092567, -0.115265, -0.022731],
}


def buffer_of(parts):
    return SampleBuffer(blocks_of(parts))


def plain_levels(samples, bins):
    """The whole recording at once, in float64, by the definition of the transform."""
    padded = np.pad(np.r_[samples.astype(float), np.zeros(1000)], 200, "reflect")
    frames = np.array([padded[at : at + 400] for at in range(0, len(samples) + 400, 160)])
    steps = np.arange(400)
    basis = np.exp(-2j * np.pi * np.outer(steps, steps[:201]) / 400)
    power = np.abs(frames * np.sin(np.pi * steps / 400) ** 2 @ basis) ** 2
    return np.log10(np.maximum(power @ filters(bins), 1e-10))


@pytest.mark.parametrize("bins", OPENAI)
def test_values_are_openais(bins):
    mel = encoder_input(*read_frames(buffer_of([read()]), 0, bins))
    assert (mel.shape, mel.dtype) == ((3000, bins), np.float32)
    np.testing.assert_allclose(mel[300, :: bins // 4], OPENAI[bins], atol=1e-4)
    assert not mel[len(read()) // 160 :].any()


@pytest.mark.parametrize("blocks", [1, 7, 900])
def test_windows_read_from_blocks_equal_the_whole_recordings(blocks):
    samples = hiss(41.234, 0.1)
    expected = plain_levels(samples, 80)[: len(samples) // 160]
    buffer = buffer_of(np.array_split(samples, blocks))
    for first in (0, 1, 1234, 4100, 4200):
        levels, _ = read_frames(buffer, first, 80)
        np.testing.assert_allclose(levels, expected[first : first + 3000], atol=1e-3)


@pytest.mark.parametrize("length", [1, 199, 479_990, 480_000, 500_000])
def test_the_loudest_value_counts_the_very_last_sample(length):
    samples = np.zeros(length, np.float32)
    samples[-1] = 1
    expected = plain_levels(samples, 80).max()
    assert max(loudest_values([buffer_of([samples])], 80))[0] == pytest.approx(expected, abs=1e-4)


def test_a_buffer_skips_far_ahead_without_holding_what_it_passes():
    buffer = buffer_of(np.full(10, block, np.float32) for block in range(1000))
    assert buffer.read(5, 12).tolist() == [0] * 5 + [1] * 2
    found = buffer.read(9008, 9011)
    assert found.tolist() == [900, 900, 901]
    assert len(buffer._held) <= 2
    assert len(buffer.read(20_000, 20_010)) == 0
    assert buffer.length == 10_000


def test_no_bit_depends_on_numpys_threads():
    samples = np.random.default_rng(0).standard_normal(160_000, np.float32)
    found = []
    for threads in (1, 2, 3):
        with threadpool_limits(threads, "blas"):
            found.append(read_frames(buffer_of([samples]), 0, 80)[0].tobytes())
    assert len(set(found)) == 1


def test_a_gap_between_blocks_reads_as_silence_and_can_be_skipped():
    buffer = SampleBuffer([(2, np.ones(2, np.float32)), (10**12, np.ones(2, np.float32))])
    assert (buffer.gap_at(0), buffer.read(0, 6).tolist()) == (range(2), [0, 0, 1, 1, 0, 0])
    assert (buffer.gap_at(6), len(buffer.gap_at(10**12))) == (range(4, 10**12), 0)
    assert buffer.read(10**12 - 1, 10**12 + 9).tolist() == [0, 1, 1]
