from contextlib import closing

import pytest

from tests.rigs.nomad import Cluster
from tests.rigs.pools import PoolWorkspace
from tests.rigs.scaling import Bench


@pytest.fixture
def work(tmp_path):
    with closing(PoolWorkspace(tmp_path)) as work:
        yield work


@pytest.fixture(scope="module")
def cluster():
    with closing(Cluster(config="telemetry { publish_allocation_metrics = true }")) as cluster:
        yield cluster


@pytest.fixture
def bench(cluster, tmp_path):
    with closing(Bench(tmp_path, cluster)) as bench:
        yield bench
