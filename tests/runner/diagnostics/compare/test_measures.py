import numpy as np
import pytest

from runner.diagnostics.compare import logits
from runner.diagnostics.compare.fingerprints import Weights
from runner.diagnostics.compare.record import Record
from runner.diagnostics.compare.sketch import Sketcher
from runner.diagnostics.compare.tolerances import TOLERANCES, default_tolerance


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sketch(*pieces):
    sketcher = Sketcher()
    for piece in pieces:
        sketcher.add(piece, piece)
    return sketcher.sketch()


def steps(values, ids=None):
    return np.array([logits.summarise(values, ids)], logits.STEP)


@pytest.mark.parametrize("where", [np.s_[:], np.s_[77, 199], np.s_[299], np.s_[:, 0]], ids=str)
def test_a_sketch_measures_an_error_wherever_it_lies(where):
    ratios = []
    for width in range(200, 240):  # each has signs of its own
        values = normal(300, width)
        changed = values.copy()
        changed[where] += 0.25
        true = np.linalg.norm(changed - values) / np.linalg.norm(values)
        ratios.append(sketch(changed).error(sketch(values)) / true)
    # One estimate has a spread of up to a quarter.
    assert np.mean(ratios) == pytest.approx(1, abs=0.25)
    assert np.std(ratios) < 0.25 and min(ratios) > 0.5


def test_a_sketch_sees_rows_and_columns_that_changed_places():
    values = normal(64, 64)
    for moved in (values[::-1], values[:, ::-1], values.T):
        assert sketch(moved).error(sketch(values)) > 1


def test_a_sketch_does_not_depend_on_how_the_rows_were_cut():
    values = normal(300, 50)
    assert sketch(values[:1], values[1:256], values[256:]).error(sketch(values)) < 1e-6


def test_kl_divergence_is_a_close_lower_bound_of_the_true_one():
    expected = 5 * normal(5000)
    found = expected + 0.1 * normal(5000, seed=1)
    p, q = (x.astype(float) - np.logaddexp.reduce(x.astype(float)) for x in (expected, found))
    true = (np.exp(p) * (p - q)).sum()
    reference = steps(expected)
    [measured] = logits.divergences(steps(found, reference["ids"][0]), reference)
    assert 0.9 * true < measured <= true * 1.001


def test_the_logit_error_ignores_a_shift_but_not_one_unlikely_token():
    values = normal(65536)
    reference = steps(values)
    assert logits.errors(steps(values + 3), reference) < 1e-6
    values[values.argmin()] -= 1
    assert logits.errors(steps(values), reference) == pytest.approx(1 / 256, rel=0.02)


def test_a_vocabulary_smaller_than_the_summary_is_measured_exactly():
    expected, found = np.log(np.float32([0.5, 0.5])), np.log(np.float32([0.25, 0.75]))
    reference = steps(expected)
    [measured] = logits.divergences(steps(found, reference["ids"][0]), reference)
    assert measured == pytest.approx(0.5 * np.log(4 / 3), rel=1e-5)


@pytest.mark.parametrize(
    ("precisions", "stored", "wanted"),
    [
        (("float32", "float32"), None, TOLERANCES["float32"]),
        (("bfloat16", "float16"), None, TOLERANCES["bfloat16"]),
        (("int8", "int4"), None, TOLERANCES["int4"]),
        (("int4", "int4"), None, TOLERANCES["int8"]),
        (("float32", "float32"), "float16", TOLERANCES["float16"]),  # a conversion
        (("float32", "float32"), "float32", TOLERANCES["float32"]),  # just other weights
    ],
)
def test_the_tolerance_is_that_of_the_coarsest_rounding_between_runs(precisions, stored, wanted):
    first = Weights("a", "float32")
    runs = [
        Record({"precision": each, "arithmetic": str(at)}) for at, each in enumerate(precisions)
    ]
    assert default_tolerance(runs, (first, Weights("b", stored) if stored else first)) == wanted


@pytest.mark.parametrize(
    ("arithmetic", "given", "wanted"),
    [
        ("ours 1", "a", "float32"),
        ("ours 1", "b", "int8"),
        ("float32", "b", "float32"),
        (None, "a", "int8"),
    ],
)
def test_the_same_arithmetic_on_the_same_bits_gets_float32s_tolerance(arithmetic, given, wanted):
    setup, weights = {"precision": "int4", "arithmetic": arithmetic}, Weights("a", "float16")
    runs = Record(setup, given="a"), Record(setup, given=given)
    assert default_tolerance(runs, (weights, weights)) == TOLERANCES[wanted]
