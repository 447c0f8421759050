"""What `yurt doctor` says of a Nomad cluster, and what a dry run shows of a job."""

from yurt.base.units import counted, format_size
from yurt.engines.nomad import render
from yurt.engines.nomad.cluster.known_faults import faults_of, scaling_faults_of
from yurt.engines.nomad.connection import NomadConnection
from yurt.model.starting import Finding
from yurt.model.worker import Worker


class NomadDiagnostics:
    def __init__(self, connection: NomadConnection, grace: float) -> None:
        self._connection, self._grace = connection, grace

    def preview(self, worker: Worker) -> object:
        job = render.render(worker, self._connection.cluster.place(worker.spec), self._grace)
        return {"Job": render.secrets_apart(job, worker)[0]}

    async def examine(self) -> list[Finding]:
        api, nodes = self._connection.api, self._connection.cluster.nodes
        findings = [Finding("nomad", True, f"{api.address}, namespace {api.namespace}")]
        if not nodes:
            return [*findings, Finding("nodes", False, "none is up", "start a Nomad client")]
        largest = format_size(max(node.memory for node in nodes))
        findings.append(
            Finding("nodes", True, f"{counted(len(nodes), 'node')}, the largest with {largest}")
        )
        for topic, drivers in (("commands", ("raw_exec", "exec")), ("images", ("docker",))):
            counts = {name: sum(name in node.drivers for node in nodes) for name in drivers}
            text = ", ".join(
                f"{name} on {counted(count, 'node')}" for name, count in counts.items() if count
            )
            fix = None if text else f"enable the {' or '.join(drivers)} driver on a client"
            findings.append(Finding(topic, bool(text), text or "no node can run them", fix))
        for node in nodes:
            faults = [fault for driver in sorted(node.drivers) for fault in faults_of(node, driver)]
            for fault in dict.fromkeys(faults + scaling_faults_of(node)):
                findings.append(Finding("node", False, fault))
        if self._connection.cluster.oversubscribes:
            findings.append(Finding("auto", True, "jobs may exceed their reservation"))
        else:
            fix = "nomad operator scheduler set-config -memory-oversubscription=true"
            findings.append(
                Finding("auto", False, "a reservation is a hard limit, doubled when it is hit", fix)
            )
        return findings
