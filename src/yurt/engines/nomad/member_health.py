"""What a running member's checks say, and what it uses."""

from contextlib import suppress
from typing import Any

from yurt.engines.checks import LIVE, OUTPUT_BYTES, command_fails
from yurt.engines.members import Load, Member
from yurt.engines.nomad.task.task import Listing, Task
from yurt.net.nomad.api import NomadError, Unreachable
from yurt.net.nomad.stats import stats_of


async def troubles(task: Task, member: Member, files: Listing) -> dict[str, str]:
    """Why each failing check fails, by its name."""
    assert task.allocation
    found, results = {}, []
    if any(check.port for check in member.checks.values()):
        path = f"/v1/client/allocation/{task.allocation['ID']}/checks"
        results = list((await task.api.send_once("GET", path) or {}).values())
    for name, check in member.checks.items():
        if check.port:
            # A check that the user added under `nomad` counts towards readiness.
            own = [result for result in results if (result["Check"] == LIVE) == (name == LIVE)]
            failing = [_said(result) for result in own if result["Status"] != "success"]
            if failing or not own:
                found[name] = f"its check on port {check.port} fails: {''.join(failing)}"
        elif name not in files:
            output = bytearray()
            with suppress(Unreachable, KeyError):  # The file may be rewritten meanwhile.
                end = files[file := f"{name}.out"]["Size"]
                await task.copy(file, max(0, end - OUTPUT_BYTES), end, output.extend)
            found[name] = command_fails(name, bytes(output), member.worker.spec)
    return found


def _said(result: dict[str, Any]) -> str:
    status = f"it answers {code}: " if (code := result.get("StatusCode")) else ""
    return status + "".join(filter(str.isprintable, " ".join(result["Output"].split())))[:200]


async def load_of(task: Task) -> Load | str:
    """Go by the wrapper's count, since Nomad's misses short processes."""
    if not task.allocation or task.allocation["ClientStatus"] != "running":
        return "it is not running"
    cores = memory = None
    with suppress(Unreachable, NomadError, ValueError):
        text = await task.text("load", await task.files())
        used, elapsed, memory = map(int, text.split()[:3])
        cores = max(0, used) / max(1, elapsed)
    if cores is not None and memory:
        return Load(cores, memory)
    # Only Nomad can measure a member whose wrapper cannot see its own cgroup.
    if isinstance(stats := await stats_of(task.api, task.allocation), str):
        return stats
    return Load(stats.cores if cores is None else cores, stats.memory)
