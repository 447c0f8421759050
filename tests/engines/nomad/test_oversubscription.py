"""Which jobs start with their cap for a limit, and what is made of one that passes its size."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.rigs.fake_nomad import NODE
from yurt.base.units import MIB
from yurt.config.load import parse_project
from yurt.engines.nomad import render
from yurt.engines.nomad.cluster.nodes import Node
from yurt.engines.nomad.cluster.placement import Cluster, Placement
from yurt.engines.nomad.oversubscription import starts_at_cap, with_cap
from yurt.engines.remote import results
from yurt.engines.remote.results import note_growth
from yurt.model.results import Resize
from yurt.model.states import Outcome
from yurt.model.worker import GrowthTerms, Role, Worker
from yurt.net.nomad.api import NomadError


def spec_of(keys):
    text = f"jobs: {{a: {{run: x, {keys}}}}}"
    return parse_project(text, Path("/work/yurt.yaml"), {}).jobs["a"].worker


def placement(driver="raw_exec", *, oversubscribes=True):
    return Placement(driver, [Node.parse(NODE)], oversubscribes=oversubscribes)


def declared(size, cap):
    return Worker(
        id="a",
        name="a",
        project="p",
        role=Role.JOB,
        spec=spec_of(f"memory: {size}MB"),
        command=("x",),
        env={},
        workspace=Path("/work"),
        memory=size * MIB,
        limit=size * MIB,
        growth=GrowthTerms(grant="a", cap=cap * MIB),
        cpu=1,
    )


@pytest.mark.parametrize(
    ("keys", "driver", "expected"),
    [
        ("memory: 100MB", "raw_exec", True),
        ("memory: 100MB", "docker", True),
        ("memory: 100MB", "exec", False),
        ("memory: auto", "exec", True),
        ("memory: auto", "qemu", False),
        ("memory: auto, grow: false", "raw_exec", False),
        ("memory: 100MB, grow: false", "raw_exec", False),
        ("memory: 100MB, retry: [{when: oom, attempts: 2}]", "raw_exec", False),
        ("memory: 9MB, nomad: {TaskGroups: [{Tasks: [{Resources: {MemoryMB: 99}}]}]}", "docker", False),
    ],
)  # fmt: skip
def test_who_starts_at_the_cap(keys, driver, expected):
    assert starts_at_cap(spec_of(keys), placement(driver)) is expected
    assert not starts_at_cap(spec_of(keys), placement(driver, oversubscribes=False))


@pytest.mark.parametrize(("size", "cap", "expected"), [(100, 400, (100, 400)), (4, 8, (10, None))])
def test_the_cap_is_never_rendered_below_the_reservation(size, cap, expected):
    job = render.render(with_cap(declared(size, cap), placement()), placement(), 5)
    resources = job["TaskGroups"][0]["Tasks"][0]["Resources"]
    assert (resources["MemoryMB"], resources.get("MemoryMaxMB")) == expected


@pytest.mark.parametrize(
    ("cluster", "pool", "expected"),
    [
        (True, None, True),
        (True, False, False),
        (False, True, True),
        ("forbidden", True, True),
        (True, "forbidden", True),
        ("forbidden", "forbidden", False),
    ],
)
def test_a_node_pools_setting_comes_first_and_neither_need_be_readable(cluster, pool, expected):
    async def get(path):
        setting = pool if path == "/v1/node/pools" else cluster
        config = {"MemoryOversubscriptionEnabled": setting}
        if path in ("/v1/nodes", "/v1/node/node"):
            return [NODE] if path == "/v1/nodes" else NODE | {"NodePool": "big"}
        if setting == "forbidden":
            raise NomadError(403, "Permission denied", path)
        if path == "/v1/node/pools":
            return [{"Name": "default"}, {"Name": "big", "SchedulerConfiguration": config}]
        return {"SchedulerConfig": config}

    fetched = asyncio.run(Cluster.fetch(SimpleNamespace(get=get, namespace="default")))
    assert fetched.place(spec_of("nomad: {NodePool: big}")).oversubscribes is expected


@pytest.mark.parametrize(
    ("seen", "outcome", "size"),
    [
        pytest.param({"peak": 90}, Outcome.OK, 100, id="fits"),
        pytest.param({"peak": 101}, Outcome.OK, 200, id="just past"),
        pytest.param({"peak": 420}, Outcome.OK, 500, id="no further than the cap"),
        pytest.param({"peak": 400, "traffic": 390}, Outcome.OK, 100, id="page cache"),
        pytest.param({"peak": 400, "earlier_peak": 400, "faults": 1}, Outcome.OK, 100, id="another's peak"),
        pytest.param({"peak": 500, "kills": 1}, Outcome.OOM, 500, id="killed at the cap"),
        pytest.param({"peak": 150, "kills": 1}, Outcome.EVICTED, 200, id="the node ran out"),
        pytest.param({"peak": 100, "kills": 1, "limit": 100}, Outcome.OOM, 100, id="cap ignored"),
    ],
)  # fmt: skip
def test_the_size_that_a_job_ends_with(seen, outcome, size):
    worker = replace(declared(100, 500), limit=500 * MIB)
    result = results.Result(status="0", began="10", ended="10.9", outgrew="10.5")
    result |= dict.fromkeys(("user", "system", "code"), "")
    result |= {name: str(value * MIB) for name, value in seen.items()}
    ending = results.ending_from(result, worker, Outcome.CANCELLED)
    note_growth(ending, worker, result.seconds_until("outgrew"))
    assert (ending.outcome, ending.limit_bytes) == (outcome, size * MIB)
    assert ending.growth == ([Resize(0.5, 100 * MIB, size * MIB)] if size > 100 else [])
