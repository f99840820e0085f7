import os
import warnings
from functools import partial

import pytest

import runner
from runner.diagnostics.isolation import isolated


def test_what_a_child_prints_stays_out_of_its_result_and_of_stdout(capfd):
    assert isolated(partial(os.write, 1, b"noise")) == 5
    assert capfd.readouterr() == ("", "noise")


def test_a_childs_warning_is_passed_on():
    with pytest.warns(runner.RunnerWarning, match="careful"):
        isolated(partial(warnings.warn, "careful", runner.RunnerWarning))


@pytest.mark.parametrize(
    ("function", "message"),
    [(partial(os._exit, 0), "ended early"), (partial(int, "x"), "ValueError: invalid literal")],
)
def test_any_other_end_is_a_backend_error(function, message):
    with pytest.raises(runner.BackendError, match=message):
        isolated(function)
