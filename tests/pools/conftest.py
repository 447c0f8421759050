from contextlib import closing

import pytest

from tests.rigs.nomad import Cluster
from tests.rigs.pools import PoolWorkspace
from tests.rigs.sandbox import Sandbox


@pytest.fixture(scope="package")
def cluster():
    with closing(Cluster(clients=3)) as cluster:
        yield cluster


@pytest.fixture(params=["local", "nomad"])
def work(request, tmp_path):
    """Its members can reach it as $HERE. `sandbox` is the network that they are on."""
    cluster = request.getfixturevalue("cluster") if request.param == "nomad" else None
    sandbox = cluster.sandbox if cluster else Sandbox()
    env = {"HERE": str(tmp_path / "work"), "YURT_GRACE": "2s"} | (cluster.env if cluster else {})
    with closing(PoolWorkspace(tmp_path, prefix=sandbox.prefix, env=env)) as work:
        work.engine, work.sandbox = request.param, sandbox
        yield work
    if not cluster:
        sandbox.close()
