from functools import cache

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from runner.speech.drafts import Draft
from runner.speech.timing import dtw, median_filter
from runner.speech.words import Alignment, with_words


def plain_dtw(costs):
    @cache
    def cheapest(row, column):
        """The cost of the best path to a cell, and where it enters each row."""
        steps = [(0.0, (0,))] if row == column == 0 else []
        if column:
            steps.append(cheapest(row, column - 1))
        for before in {column, max(column - 1, 0)} if row else ():
            cost, entries = cheapest(row - 1, before)
            steps.append((cost, (*entries, column)))
        cost, entries = min(steps)
        return cost + costs[row, column], entries

    return list(cheapest(costs.shape[0] - 1, costs.shape[1] - 1)[1])


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 40), (30, 11), (25, 90)])
@pytest.mark.parametrize("mean", [-1, 0, 1])
def test_dtw_finds_the_cheapest_path(shape, mean):
    costs = np.random.default_rng(0).normal(mean, 1, shape)
    assert dtw(costs) == plain_dtw(costs)


@pytest.mark.parametrize("length", [4, 7, 50])
def test_the_median_filter_equals_sorting(length):
    values = np.random.default_rng(0).standard_normal((5, length), np.float32)
    spans = sliding_window_view(np.pad(values, [(0, 0), (3, 3)], "reflect"), 7, axis=1)
    np.testing.assert_array_equal(median_filter(values), np.median(spans, axis=-1))


def words_of(pieces, spaced=True, times=None):
    times = times or [0.2 * at for at in range(len(pieces) + 1)]
    draft = Draft(0, times[-1], tuple(range(len(pieces))), tuple(pieces))
    [timed] = with_words([draft], Alignment(times, [0.5] * len(pieces)), 1000, spaced)
    return timed.words


def test_punctuation_joins_its_word_and_takes_no_time():
    words = words_of([" He", " said", ",", ' "', "un", "likely", '."', " ¿", " Qué", "?"])
    assert [word.text for word in words] == [" He", " said,", ' "unlikely."', " ¿ Qué?"]
    assert (words[1].start, words[1].end) == (0.2, 0.4)


def test_a_script_without_spaces_is_split_into_whole_characters():
    words = words_of(["日本", "", "", "語", "。", "は"], spaced=False)
    assert [word.text for word in words] == ["日本", "語。", "は"]
    assert words[1].tokens == (1, 2, 3, 4)


def test_a_pause_is_not_part_of_the_sentence_after_it():
    words = words_of([" a", " b", ".", " c", " d"], times=[0, 0.3, 0.6, 0.9, 5.0, 5.3])
    assert (words[2].start, words[2].end) == pytest.approx((4.4, 5.0))
