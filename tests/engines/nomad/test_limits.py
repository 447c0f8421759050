"""A namespace's drivers, a client's max_kill_timeout, and the sums of `yurt top`."""

import pytest
import yaml

from tests.engines.nomad.test_nodes import gpus, node, task
from yurt.base.units import MIB
from yurt.engines.nomad.cluster.limits import Namespace, grace_warning
from yurt.engines.nomad.cluster.placement import Cluster, NoNode
from yurt.engines.nomad.cluster.survey import overview_of
from yurt.model.specs import Service, WorkerSpec

ALL = {name: {"Detected": True} for name in ("raw_exec", "exec", "docker")}


def place(spec, only=(), banned=(), drivers=ALL):
    capabilities = {"EnabledTaskDrivers": only, "DisabledTaskDrivers": banned}
    namespace = Namespace.parse({"Name": "ci", "Capabilities": capabilities})
    return Cluster([node("n", Drivers=drivers)], False, namespace=namespace).place(spec)


@pytest.mark.parametrize(
    ("rules", "driver"),
    [
        ({}, "raw_exec"),
        ({"banned": ["raw_exec"]}, "exec"),
        ({"only": ["exec", "docker"]}, "exec"),
        ({"only": ["raw_exec", "exec"], "banned": ["raw_exec"]}, "exec"),
    ],
)
def test_a_job_and_its_services_take_the_best_driver_that_is_allowed(rules, driver):
    placement = place(
        WorkerSpec(services={"db": Service(command=(), worker=WorkerSpec())}), **rules
    )
    assert (placement.driver, placement.service_drivers) == (driver, {"db": driver})


@pytest.mark.parametrize(
    ("spec", "rules", "cause"),
    [
        (WorkerSpec(), {"only": ["docker"]}, "the raw_exec or exec driver$"),
        (WorkerSpec(transfer=False), {"banned": ["raw_exec"]}, "the raw_exec driver$"),
        (WorkerSpec(image="i"), {"banned": ["docker"]}, "the docker driver$"),
        (WorkerSpec(nomad=yaml.safe_load(task("Driver: exec"))), {"only": ["x"]}, "the exec dr"),
        (
            WorkerSpec(nomad={"TaskGroups": [{"Tasks": [{}, {"Driver": "docker"}]}]}),
            {"banned": ["docker"]},
            "the docker driver, for a task under 'nomad'",
        ),
        (
            WorkerSpec(services={"db": Service(command=(), worker=WorkerSpec(image="i"))}),
            {"banned": ["docker"]},
            "the docker driver, for its service db",
        ),
    ],
)
def test_a_refusal_names_the_namespace(spec, rules, cause):
    with pytest.raises(NoNode, match=f"^the namespace 'ci' does not allow {cause}"):
        place(spec, **rules)


def test_a_refusal_says_why_the_driver_that_the_nodes_have_is_passed_over():
    with pytest.raises(NoNode, match=r"no node has the exec driver \(.* not allow the raw_exec"):
        place(WorkerSpec(), banned=["raw_exec"], drivers={"raw_exec": {"Detected": True}})


@pytest.mark.parametrize(
    ("grace", "known", "words"),
    [
        (30, {}, None),
        (60, {}, 'which is 30 s by default; clients need max_kill_timeout = "65s"'),
        (60, {"a": 90}, "by default"),
        (60, {"a": 90, "b": 60}, None),
        (5, {"b": 2}, "the node b kills it after its max_kill_timeout of 2 s"),
    ],
)
def test_a_grace_period_that_a_client_cuts_short(grace, known, words):
    warning = grace_warning(grace, [node(name, ID=name) for name in "ab"], known)
    assert words in warning if words else warning is None


def test_the_totals_leave_out_nodes_that_take_no_work():
    def sized(name, **raw):
        room = {
            "Cpu": {"CpuShares": 4000},
            "Memory": {"MemoryMB": 1000},
            "Devices": [gpus("T4", 2)],
        }
        return node(name, {"cpu.numcores": "4"}, ID=name, NodeResources=room, **raw)

    def allocation(where):
        card = {"Vendor": "nvidia", "Type": "gpu", "Name": "T4", "DeviceIDs": ["x"]}
        held = {"Cpu": {"CpuShares": 500}, "Memory": {"MemoryMB": 100}, "Devices": [card]}
        names = {"Name": "web.g[0]", "JobID": "web", "Namespace": "shop", "NodeID": where}
        states = {"DesiredStatus": "run", "ClientStatus": "running", "CreateTime": 10**9}
        return names | states | {"AllocatedResources": {"Tasks": {"t": held}}}

    nodes = [sized("a"), sized("b", DrainStrategy={"Deadline": 1})]
    seen = overview_of(nodes, list(map(allocation, ["a", "b", "gone"])), [], [], 61)
    assert (seen.free.cpu, seen.free.memory_bytes, seen.free.counts) == (3.5, 900 * MIB, {"gpu": 1})
    assert [(row.state, row.held.cpu) for row in seen.nodes] == [("ready", 0.5), ("draining", 0.5)]
    assert [(row.node, row.seconds) for row in seen.holders] == [("a", 60), ("b", 60)]
