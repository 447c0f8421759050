"""Stable indices for the nodes of plain Nomad system jobs that ask for them in their meta."""

import json
import re
import time
from typing import Any

from yurt.base import units
from yurt.base.errors import InputError, Say
from yurt.base.loops import finish_all
from yurt.net.nomad.api import Api, job_path
from yurt.net.nomad.variables import Variables
from yurt.policy.pools.membership import assign_indices

OPT_IN, HOLD = "yurt_index", "yurt_index_hold"
DEFAULT_HOLD = 600.0
_STATE = "yurt_index"  # The item that says which of the variable's items are yurt's.


async def index_system_jobs(api: Api, say: Say) -> None:
    jobs = await api.get("/v1/jobs", meta="true", filter='Type == "system"')
    jobs = [
        job
        for job in jobs
        if not job["Stop"] and (job.get("Meta") or {}).get(OPT_IN, "").lower() in ("1", "true")
    ]
    if jobs:
        nodes = {node["ID"]: node for node in await api.get("/v1/nodes")}
        await finish_all(_index(api, job, nodes, say) for job in jobs)


async def _index(api: Api, job: dict[str, Any], nodes: dict[str, Any], say: Say) -> None:
    # A variable's path may have no dot.
    path = "nomad/jobs/" + re.sub(r"[^\w/~-]", "~", job["ID"], flags=re.A)
    variables = Variables(api)
    items, version = await variables.get(path)
    allocations = await api.get(job_path(job["ID"]) + "/allocations") or []
    alive = ("pending", "running", "unknown")
    live = {alloc["NodeID"] for alloc in allocations if alloc["ClientStatus"] in alive}
    state = json.loads(items.get(_STATE, '{"indices": {}, "left": {}}'))
    try:
        hold = units.parse_duration(job["Meta"][HOLD]) if HOLD in job["Meta"] else DEFAULT_HOLD
    except ValueError as error:
        raise InputError(f"{job['ID']}: {HOLD}: {error}") from None
    present = sorted(live & nodes.keys(), key=lambda node: nodes[node]["Name"])
    indices, left = assign_indices(state["indices"], state["left"], present, time.time(), hold)
    if (indices, left) == (state["indices"], state["left"]):
        return
    theirs = {key: value for key, value in items.items() if key not in state["indices"]}
    ours = {node: str(index) for node, index in indices.items()}
    ours[_STATE] = json.dumps({"indices": indices, "left": left})
    if await variables.put(path, theirs | ours, version):
        for node in indices.keys() - state["indices"].keys():
            say(f"{job['ID']}: {nodes[node]['Name']} has the index {indices[node]}, in {path}")
