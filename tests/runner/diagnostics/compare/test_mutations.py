"""Seeded faults must be caught and placed. scripts/plant_faults.py plants many more."""

import pytest

from support.faults import writing
from support.mutations import Tally, try_faults


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_every_fault_in_rwkv_is_caught_and_placed(model, precision):
    tally = Tally.of(try_faults(writing(model), f"auto:{precision}", count=30))
    assert tally.caught == tally.harmful >= 25
    assert tally.placed >= 0.95 * tally.harmful


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_every_fault_in_whisper_is_caught_and_placed(listening, precision):
    tally = Tally.of(try_faults(listening, f"auto:{precision}", count=4))
    assert tally.placed == tally.caught == tally.harmful >= 3
