"""yurt's verdict on where a job could run, beside that of Nomad's own scheduler."""

import pytest

from tests.model.test_constraints import VERDICTS
from tests.rigs.needs import until
from tests.rigs.nomad import Cluster as RealCluster
from yurt.config.keys.workers import merge_json
from yurt.engines.nomad.cluster.nodes import Node
from yurt.engines.nomad.cluster.placement import Cluster, NoNode
from yurt.model.constraints import parse_constraint
from yurt.model.specs import WorkerSpec

pytestmark = pytest.mark.slow

MODES = {"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}


@pytest.fixture(scope="module")
def verdicts():
    real = RealCluster()

    def raw_node():
        return real.api("GET", f"/v1/node/{real.ready_nodes()['client1']['ID']}")

    def is_placed_by_nomad(nomad):
        task = {"Name": "job", "Driver": "raw_exec", "Config": {"command": "true"}}
        job = {"ID": "a", "Type": "batch", "TaskGroups": [{"Name": "g", "Tasks": [task]}]}
        return not real.api("POST", "/v1/job/a/plan", {"Job": merge_json(job, nomad)})[
            "FailedTGAllocs"
        ]

    def is_placed_by_yurt(nomad):
        try:
            return bool(Cluster([node], False).place(WorkerSpec(nomad=nomad)))
        except NoNode:
            return False

    try:
        meta = {f"v{n}": row[0] for n, row in enumerate(VERDICTS) if row[0] is not None}
        real.api(
            "POST",
            f"/v1/client/metadata?node_id={raw_node()['ID']}",
            {"Meta": meta | {"other": "same"}},
        )
        volume = {"Name": "cache", "PluginID": "mkdir", "RequestedCapabilities": [MODES]}
        real.api("PUT", "/v1/volume/host/create", {"Volume": volume})
        until(lambda: "other" in (raw := raw_node())["Meta"] and raw["HostVolumes"], "the node")
        node = Node.parse(raw_node())
        yield lambda nomad: (is_placed_by_yurt(nomad), is_placed_by_nomad(nomad))
    finally:
        real.close()


def test_constraints(verdicts):
    for number, (value, test, holds) in enumerate(VERDICTS):
        own = parse_constraint(f"meta.v {test}")
        raw = {"LTarget": f"${{meta.v{number}}}", "Operand": own.operator, "RTarget": own.value}
        assert verdicts({"Constraints": [raw]}) == (holds, holds), (value, test)


def test_datacenters_volumes_and_devices(verdicts):
    def group(**keys):
        return {"TaskGroups": [keys]}

    for nomad, is_placed in [
        ({"datacenters": ["nowhere", "d*1"]}, True),
        ({"Datacenters": ["dc?"]}, False),
        (group(Volumes={"c": {"Type": "host", "Source": "cache", **MODES}}), True),
        (group(Volumes={"c": {"Type": "host", "Source": "nosuch"}}), False),
        (group(Tasks=[{"Resources": {"Devices": [{"Name": "nvidia/gpu"}]}}]), False),
    ]:
        assert verdicts(nomad) == (is_placed, is_placed), nomad
