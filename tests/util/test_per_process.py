"""A value that each process makes for itself."""

import itertools
import os

import pytest

from pseudocron.util.per_process import PerProcess


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_its_own_value():
    value = PerProcess(itertools.count().__next__)
    assert [value.get(), value.get()] == [0, 0]
    child = os.fork()
    if not child:
        os._exit(0 if [value.get(), value.get(), value.inherited] == [1, 1, [0]] else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert value.get() == 0
    value.reset()
    assert value.get() == 1
