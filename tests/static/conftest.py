import functools

import pytest

from tools import checkers


@pytest.fixture(scope="session")
def mypy(tmp_path_factory):
    """`mypy(programs, plugin=...)`, with one cache for all the tests."""
    return functools.partial(checkers.mypy, cache=tmp_path_factory.mktemp("mypy"))
