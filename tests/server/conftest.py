from contextlib import closing

import pytest

from tests.rigs.pools import PoolWorkspace


@pytest.fixture
def work(tmp_path):
    with closing(PoolWorkspace(tmp_path)) as work:
        yield work
