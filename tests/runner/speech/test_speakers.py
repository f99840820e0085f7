from itertools import combinations

import numpy as np
import pytest

from runner.speech.buffer import SampleBuffer
from runner.speech.clustering import average_linkage, centroids
from runner.speech.diarize import Turn, embed_windows, find_turns
from runner.speech.fbank import fbank
from runner.speech.speakers import speakers_of
from support.speakers import Pitches, talk
from support.speech import read
from support.transcripts import paced


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def test_the_filter_banks_are_kaldis():
    kaldi = pytest.importorskip("kaldi_native_fbank")
    options, samples = kaldi.FbankOptions(), read()[8000:40000]
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    online = kaldi.OnlineFbank(options)
    online.accept_waveform(16000, samples.tolist())
    wanted = [online.get_frame(at) for at in range(online.num_frames_ready)]
    np.testing.assert_allclose(fbank(samples), wanted, atol=2e-3)


def test_average_linkage_merges_as_its_definition_does():
    vectors = unit(np.random.default_rng(0).normal(size=(25, 4)))
    distances, clusters, wanted = 1 - vectors @ vectors.T, [[at] for at in range(25)], []
    while len(clusters) > 1:
        mean, a, b = min(
            (distances[np.ix_(a, b)].mean(), a, b) for a, b in combinations(clusters, 2)
        )
        clusters = [each for each in clusters if each not in (a, b)] + [a + b]
        wanted.append(mean)
    found = [merge.distance for merge in average_linkage(vectors)]
    assert found == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("count", "people"), [((1, 100), 3), ((2, 2), 2), ((1, 1), 1), ((5, 9), 5), ((50, 50), 31)]
)
def test_a_stray_piece_is_no_person_and_a_count_is_met_if_it_can_be(count, people):
    noise = np.random.default_rng(0).normal(0, 0.05, (31, 16))
    vectors = unit(np.eye(16)[[0, 1, 2] * 10 + [3]] + noise)
    assert len(centroids(vectors, np.full(31, 1.5, np.float32), 2, count)) == people


def turns_of(blocks, origin=0):
    buffer, models = SampleBuffer(blocks, origin), Pitches()
    windows = list(embed_windows(models, buffer))
    return find_turns(windows, (1, 100), origin, buffer.length), models.windows


def test_turns_keep_the_recordings_clock_and_may_overlap_and_a_gap_costs_nothing():
    first = talk("BBBBBBBBBB" + " " * 14) + talk("        AAAAAAAAAA  CCCC")
    blocks = [(16000, first), (16000 * 36000, talk("CCCCCAAAAAA"))]
    turns, windows = turns_of(blocks, origin=16000)
    wanted = [(1, 6, 0), (5, 10, 1), (11, 13, 2), (36000, 36002.5, 2), (36002.5, 36005.5, 1)]
    np.testing.assert_allclose(np.array(turns) / [1000, 1000, 1], wanted, atol=0.03)
    assert windows < 10


@pytest.mark.parametrize(
    ("people", "count"), [("", 0), ("    ", 0), ("A", 1), ("AB", 1), ("AAAAABBBBB", 2)]
)
def test_scraps_of_audio_have_their_few_turns(people, count):
    assert len(turns_of([(0, talk(people))] if people else [])[0]) == count


def test_a_speaker_changes_between_sentences_when_the_turn_is_a_little_off():
    words = paced("Did you go there? Yes we did.", 0).words
    assert speakers_of(words, [Turn(0, 1850, 0), Turn(1850, 3000, 1)]) == [0] * 4 + [1] * 3


def test_a_murmur_takes_no_word_but_an_interruption_does():
    words = paced("and so we all went down to the", 0).words
    assert speakers_of(words, [Turn(0, 800, 0), Turn(800, 1200, 1), Turn(1200, 4000, 0)]) == [0] * 8
    assert speakers_of(words, [Turn(0, 1600, 0), Turn(1600, 4000, 1)]) == [0] * 4 + [1] * 4


def test_words_far_from_any_turn_go_to_the_nearest():
    words = paced("La la.", 100).words
    assert speakers_of(words, [Turn(0, 9, 0), Turn(20, 30, 1)]) == [1, 1]
    assert speakers_of(words, []) == [0, 0]
