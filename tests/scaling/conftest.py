from contextlib import closing

import pytest

from tests.rigs.nomad import Cluster
from tests.rigs.scaling import Bench


@pytest.fixture(scope="package")
def cluster():
    with closing(Cluster(config="telemetry { publish_allocation_metrics = true }")) as cluster:
        yield cluster


@pytest.fixture
def work(cluster, tmp_path):
    """Its members can reach it as $HERE."""
    with closing(Bench(tmp_path, cluster)) as work:
        work.env["HERE"] = str(work.path)
        yield work
