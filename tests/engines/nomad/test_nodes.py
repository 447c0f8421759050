"""Which nodes could take a worker, and which have known faults."""

import pytest
import yaml

from tests.rigs.fake_nomad import NODE
from yurt.engines.nomad.cluster.nodes import Node, faults_of, scaling_faults_of
from yurt.engines.nomad.cluster.placement import Cluster, NoNode
from yurt.model.constraints import parse_constraint
from yurt.model.specs import WorkerSpec


def node(name, attributes=None, devices=None, **raw):
    facts = {
        key: value for key, value in (NODE["Attributes"] | (attributes or {})).items() if value
    }
    resources = NODE["NodeResources"] | {"Devices": devices}
    return Node.parse(NODE | {"Name": name, "Attributes": facts, "NodeResources": resources} | raw)


def gpus(model, count):
    return {
        "Vendor": "nvidia",
        "Type": "gpu",
        "Name": model,
        "Instances": [{"Healthy": True}] * count,
    }


NODES = [
    node("plain", {"kernel.version": "5.15.0-91-generic"}, Meta={"rack": "a"}),
    node("gpu", {"vault.version": "1.15.0"}, [gpus("T4", 2), gpus("A100", 1)], Datacenter="eu-1"),
    node(
        "store",
        Datacenter="eu-2",
        HostVolumes={
            "certs": {"ReadOnly": True, "ID": ""},
            "cache": {"ReadOnly": False, "ID": "1f0c"},
            "own[0]": {"ReadOnly": False},
        },
    ),
    node("windows", {"kernel.name": "windows"}, Datacenter="us-1"),
]
ALL = "plain gpu store"


def placed(nomad, *constraints, nodes=NODES):
    spec = WorkerSpec(
        nomad=yaml.safe_load(nomad), constraints=tuple(map(parse_constraint, constraints))
    )
    return " ".join(each.name for each in Cluster(nodes, False).place(spec).nodes)


def group(keys):
    return f"TaskGroups: [{{{keys}}}]"


def task(keys):
    return group(f"Tasks: [{{{keys}}}]")


def device(keys):
    return task(f"Resources: {{Devices: [{{{keys}}}]}}")


def volume(keys):
    return group(f"Volumes: {{c: {{{keys}}}}}")


RACK = "Constraints: [{LTarget: '${meta.rack}', Operand: '=', RTarget: %s}]"


@pytest.mark.parametrize(
    ("nomad", "names"),
    [
        ("{}", ALL),
        ("Datacenters: []", ALL),
        ("Datacenters: ['eu-*']", "gpu store"),
        ("datacenters: [dc1, '*-2', nowhere]", "plain store"),
        (device("Name: gpu"), "gpu"),
        (device("Name: nvidia/gpu, Count: 2"), "gpu"),
        (device("name: nvidia/gpu/A100"), "gpu"),
        (
            volume(
                "Type: host, Source: cache, AccessMode: single-node-writer, AttachmentMode: file-system"
            ),
            "store",
        ),
        (volume("Type: host, Source: certs, ReadOnly: true"), "store"),
        (volume("Type: host, Source: own, PerAlloc: true"), "store"),
        (volume("Type: csi, Source: ebs"), ALL),
        (task("Vault: {Role: ci}"), "gpu"),
        (task("Vault: null"), ALL),
        (
            group(
                "Constraints: [{LTarget: '${attr.vault.version}', Operand: is_not_set}], Tasks: [{Vault: {}}]"
            ),
            "plain store",
        ),
        (RACK % "a", "plain"),
        (
            "Constraints: [{LTarget: 'a,b', Operand: set_contains, RTarget: '${meta.rack}'}]",
            "plain",
        ),
        (
            "Constraints: [{Operand: distinct_hosts}, {LTarget: '${meta.no}', Operand: distinct_property}]",
            ALL,
        ),
        (
            "{Constraints: [7, {LTarget: 1}], Datacenters: x, TaskGroups: [{Volumes: [], Tasks: [{Resources: 1}]}]}",
            ALL,
        ),
    ],
)
def test_only_the_nodes_that_qualify_are_kept(nomad, names):
    assert placed(nomad) == names


@pytest.mark.parametrize(
    ("nomad", "cause"),
    [
        ("Datacenters: [nowhere, 'eu-?']", "no node is in the datacenter 'nowhere' or 'eu-?'"),
        ("Datacenters: [us-1]", "no node is in the datacenter 'us-1'"),
        (device("Name: amd/gpu"), "no node has the device 'amd/gpu'"),
        (device("Name: nvidia"), "no node has the device 'nvidia'"),
        (device("Name: gpu, Count: 3"), "no node has 3 of the device 'gpu'"),
        (
            group("Tasks: [&t {Resources: {Devices: [{Name: nvidia/gpu/A100}]}}, *t]"),
            "no node has 2 of the device 'nvidia/gpu/A100'",
        ),
        (
            volume("Type: host, Source: nosuch, ReadOnly: true"),
            "no node has the host volume 'nosuch'",
        ),
        (volume("Type: host, Source: certs"), "no node has a writable host volume 'certs'"),
        (
            task("Vault: {Cluster: eu}"),
            "no node is connected to the Vault cluster 'eu', which a task's 'Vault' needs",
        ),
        (RACK % "b", "no node meets the constraint 'meta.rack == b'"),
        (group(RACK % "b"), "no node meets the constraint 'meta.rack == b'"),
        (
            group(f"Tasks: [{{}}, {{{RACK % 'b'}}}]"),
            "no node meets the constraint 'meta.rack == b'",
        ),
        (
            f"{RACK % 'a'}\n{device('Name: gpu')}",
            "no node that meets its other requirements has the device 'gpu'",
        ),
    ],
)
def test_a_refusal_names_its_cause(nomad, cause):
    with pytest.raises(NoNode) as refusal:
        placed(nomad)
    assert str(refusal.value) == cause


def test_refusals_of_a_cluster_without_linux_or_vault():
    with pytest.raises(NoNode, match="no Linux node"):
        placed("{}", nodes=NODES[-1:])
    with pytest.raises(NoNode, match="no node is connected to Vault"):
        placed(task("Vault: {Role: ci}"), nodes=NODES[:1])


def test_a_refusal_explains_the_prerelease_rule():
    with pytest.raises(NoNode, match=r"prerelease.*write 'attr.kernel.version semver >= 5.10-0'"):
        placed("{}", "kernel.version version >= 5.10")


def aged(version, cgroups):
    facts = {"nomad.version": version, "os.cgroups.version": cgroups}
    return node("n1", facts, Drivers=NODE["Drivers"] | {"docker": {"Detected": True}})


def assert_warnings(found, version, causes):
    assert len(found) == len(causes), found
    for line, cause in zip(found, causes, strict=True):
        assert line.startswith(f"the node n1 runs Nomad {version}: ")
        assert cause in line


@pytest.mark.parametrize(
    ("version", "cgroups", "driver", "causes"),
    [
        ("1.8.0", "1", "raw_exec", []),
        ("1.7.7", "2", "raw_exec", ["needs 1.8"]),
        ("1.6.3", None, "raw_exec", ["needs 1.8", "raw_exec sets no memory limit"]),
        ("1.6.3", None, "docker", ["needs 1.8"]),
        ("1.9.0+ent", "2", "docker", ["hangs"]),
        ("1.9.0", "2", "raw_exec", []),
        ("1.9.1", None, "docker", []),
        ("1.10.3", None, "raw_exec", ["no cgroups", "crashes"]),
        ("1.10.4", None, "raw_exec", ["no cgroups"]),
        ("1.9.12+ent", None, "raw_exec", ["no cgroups"]),
        ("custom", "2", "raw_exec", []),
    ],
)
def test_faults_for_jobs(version, cgroups, driver, causes):
    assert_warnings(faults_of(aged(version, cgroups), driver), version, causes)


@pytest.mark.parametrize(
    ("version", "cgroups", "causes"),
    [
        ("1.8.1", "1", ["overwrite"]),
        ("1.8.2", "2", ["page cache"]),
        ("1.9.6", None, ["no processes"]),
        ("1.11.1", "2", []),
        ("1.10.8+ent", "2", []),
        ("1.11.2", "2", []),
    ],
)
def test_faults_for_scaling(version, cgroups, causes):
    assert_warnings(scaling_faults_of(aged(version, cgroups)), version, causes)
