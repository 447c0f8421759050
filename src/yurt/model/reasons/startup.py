"""What holds up a job that has been handed to its engine."""

from collections.abc import Sequence

from yurt.base.units import format_size
from yurt.model.reasons.reason import Reason, Why

NODE = Reason(Why.NODE, "waits for a node")
PLACED = Reason(Why.STARTUP, "starts on its node")
#: Steps of any job on a busy cluster, which are stored but not worth a line of output.
ROUTINE = (NODE, PLACED)

READY_NODE = Reason(Why.NODE, "waits for a node to be ready")
OWN_NODE = Reason(
    Why.NODE, "waits for a node with no other such job (one_per_node)", subject="rival"
)
PACKING = Reason(Why.STARTUP, "waits for its files to be packed", subject="packing")


def node_with(resources: Sequence[str]) -> Reason:
    short = " and ".join(resources)
    return Reason(Why.NODE, f"waits for a node with free {short}", subject=short)


def node_meeting(constraints: Sequence[str]) -> Reason:
    unmet = ", ".join(constraints)
    return Reason(Why.NODE, f"waits for a node that is not ruled out by: {unmet}", subject=unmet)


def rival_to_leave(job: str) -> Reason:
    return Reason(Why.NODE, f"waits for {job} to leave its node (one_per_node)", subject=job)


def template_input(missing: str) -> Reason:
    return Reason(Why.STARTUP, f"waits for {missing}, which a template reads", subject=missing)


def driver(node: str, message: str) -> Reason:
    return Reason(Why.STARTUP, f"waits on {node}: {message}", subject=message)


def pulling(image: str, progress: str = "") -> Reason:
    text = f"pulling {image}; {progress}" if progress else f"pulling {image}"
    return Reason(Why.STARTUP, text, subject=image)


def service(name: str) -> Reason:
    return Reason(Why.STARTUP, f"waits for its service {name} to be ready", subject=name)


def sending(node: str, done: int, total: int) -> Reason:
    return _transfer(Why.STARTUP, f"sends its files to {node}", done, total)


def fetching_outputs(done: int, total: int) -> Reason:
    return _transfer(Why.FINISHING, "brings back its outputs", done, total)


def fetching_files(done: int, total: int) -> Reason:
    return _transfer(Why.FINISHING, "brings back its files", done, total)


def _transfer(kind: Why, doing: str, done: int, total: int) -> Reason:
    text = f"{doing}; {format_size(done)} of {format_size(total)}"
    return Reason(kind, text, subject=doing)
