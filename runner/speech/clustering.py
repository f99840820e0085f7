"""Grouping voice embeddings into people, by average linkage on cosine distance."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.backends.host import blas_threads
from runner.speech.buffer import Floats

THRESHOLD = 0.6  # the distance beyond which two clusters are two people


class Merge(NamedTuple):
    distance: float
    kept: int  # a member of each cluster
    joined: int


def centroids(vectors: Floats, seconds: Floats, least: float, count: tuple[int, int]) -> Floats:
    """A unit vector for each person, of whom there are from `count[0]` to `count[1]` if possible.

    Each of the unit `vectors` stands for some `seconds`. A cluster with under `least` is no person.
    """
    merges = average_linkage(vectors)
    natural = sum(merge.distance <= THRESHOLD for merge in merges)
    for bar in (min(least, 0.999 * float(seconds.sum())), least / 4, 0.0):
        counts = np.array(_people_after_each(merges, seconds, bar))
        if counts.max() >= count[0]:
            break
    # The cut of the tree that has an allowed count, and is the nearest to the threshold's.
    misses = np.abs(counts - counts.clip(*count))
    steps = int(np.lexsort((np.abs(np.arange(len(counts)) - natural), misses))[0])
    labels = np.arange(len(vectors))
    for merge in merges[:steps]:
        labels[labels == labels[merge.joined]] = labels[merge.kept]
    clusters = (labels == label for label in np.unique(labels))
    sums = np.array([vectors[each].sum(axis=0) for each in clusters if seconds[each].sum() >= bar])
    return np.asarray(sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-9))


def average_linkage(vectors: Floats) -> list[Merge]:
    """Every merge, the nearest first, by the nearest-neighbour chain algorithm."""
    with blas_threads(1):
        similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    sizes = np.ones(len(vectors), np.float32)
    merges: list[Merge] = []
    chain: list[int] = []
    while len(merges) < len(vectors) - 1:
        chain = chain or [int(sizes.argmax())]
        row = similarity[chain[-1]]
        nearest = int(row.argmax())
        if len(chain) == 1 or row[nearest] > row[chain[-2]]:
            chain.append(nearest)
            continue
        joined, kept = chain.pop(), chain.pop()
        merges.append(Merge(1 - float(row[kept]), kept, joined))
        total = sizes[kept] + sizes[joined]
        mean = (sizes[kept] * similarity[kept] + sizes[joined] * row) / total
        similarity[kept] = similarity[:, kept] = mean
        similarity[joined] = similarity[:, joined] = -np.inf
        sizes[kept], sizes[joined] = total, 0
    return sorted(merges, key=lambda merge: merge.distance)


def _people_after_each(merges: list[Merge], seconds: Floats, least: float) -> list[int]:
    """How many clusters are large enough: at first, and after each merge."""
    labels: NDArray[np.intp] = np.arange(len(seconds))
    totals = seconds.astype(np.float64)
    counts = [int((totals >= least).sum())]
    for merge in merges:
        kept, joined = labels[merge.kept], labels[merge.joined]
        labels[labels == joined] = kept
        totals[kept], totals[joined] = totals[kept] + totals[joined], -1
        counts.append(int((totals >= least).sum()))
    return counts
