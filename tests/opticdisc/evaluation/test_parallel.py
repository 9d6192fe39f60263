import os

import pytest

from opticdisc.evaluation.parallel import map_in_parallel
from opticdisc.shared.errors import OpticDiscError


def test_results_of_several_processes_keep_the_order_of_the_items():
    assert map_in_parallel(str, range(120), 2, "Testing") == [str(index) for index in range(120)]


def test_exception_in_a_process_reaches_the_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        map_in_parallel(int, ["1"] * 60 + ["invalid"], 2, "Testing")


def test_crashed_process_raises_an_error_instead_of_dropping_its_item():
    with pytest.raises(OpticDiscError, match=r"crashed or timed out on photograph \d of 60"):
        map_in_parallel(os._exit, [1] * 60, 2, "Testing")
