"""Sherpa's routes, in its shapes and with its words."""

import json
import logging
import re
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import wraps
from typing import Any

from aiohttp import web
from prometheus_client import Metric

from yurt.base.errors import YurtError, suggest
from yurt.base.units import FALSE_WORDS, TRUE_WORDS
from yurt.model.scaling import ScalingPolicy
from yurt.net.replies import json_response, plain, takes
from yurt.scaling.groups.leadership import NotLeader
from yurt.scaling.groups.scaler import Refusal, Scaler, ScalerOptions
from yurt.scaling.groups.sherpa_policies import parse_job_policy, parse_policy, policy_json
from yurt.scaling.journal import Scaling

Handler = Callable[[web.Request], Awaitable[web.Response]]


@dataclass(frozen=True, kw_only=True)
class SherpaContext:
    """What a server that mounts the routes must put under `SHERPA`."""

    scaler: Scaler | None  # Only a server on Nomad has one.
    options: ScalerOptions
    address: str
    metrics: Callable[[], Iterable[Metric]]
    exposition: Handler  # The route that gives the metrics to Prometheus.


SHERPA = web.AppKey("sherpa", SherpaContext)
routes = web.RouteTableDef()
_ENGINES = {"api": "Sherpa API", "meta": "Nomad Job Group Meta", "none": "Disabled"}
_log = logging.getLogger(__name__)


def on_the_leader(handler: Callable[[web.Request, Scaler], Awaitable[web.Response]]) -> Handler:
    @wraps(handler)
    async def handle(request: web.Request) -> web.Response:
        context = request.app[SHERPA]
        if (scaler := context.scaler) is None:
            return plain(
                501, "policies are for Nomad's job groups; start the server with --engine nomad"
            )
        try:
            if not scaler.leadership.is_leader:
                raise NotLeader
            return await handler(request, scaler)
        except Refusal as refusal:
            _log.debug("refusing %s: %s %s", request.path, refusal.text, refusal.why)
            return plain(refusal.status, refusal.text, refusal.why)
        except NotLeader:
            if (leader := scaler.leadership.leader_address) in (None, context.address):
                return plain(503, "no cluster leader found")
            return web.Response(status=307, headers={"Location": f"{leader}{request.raw_path}"})
        except YurtError as error:
            return plain(500, str(error))

    return handle


def _job_json(policies: dict[str, ScalingPolicy]) -> dict[str, Any]:
    return {group: policy_json(policy) for group, policy in sorted(policies.items())}


@routes.get("/v1/policies")
@on_the_leader
async def list_policies(request: web.Request, scaler: Scaler) -> web.Response:
    jobs = sorted(scaler.policies.items())
    return json_response({job: _job_json(groups) for job, groups in jobs})


@routes.get("/v1/policy/{job}")
@routes.get("/v1/policy/{job}/{group}")
@on_the_leader
async def read_policy(request: web.Request, scaler: Scaler) -> web.Response:
    groups = _job_json(scaler.policies.get(request.match_info["job"], {}))
    group = request.match_info.get("group")
    if found := groups if group is None else groups.get(group):
        return json_response(found)
    raise web.HTTPNotFound


@routes.post("/v1/policy/{job}")
@routes.post("/v1/policy/{job}/{group}")
@routes.put("/v1/policy/{job}")
@routes.put("/v1/policy/{job}/{group}")
@on_the_leader
async def write_policy(request: web.Request, scaler: Scaler) -> web.Response:
    _require_api_engine(scaler)
    group, changes = request.match_info.get("group"), dict[str, ScalingPolicy | None]()
    try:
        body = json.loads(await request.read())
        changes.update(parse_job_policy(body) if group is None else {group: parse_policy(body)})
    except (ValueError, RecursionError) as error:
        return plain(422, str(error))
    await scaler.write_policies(request.match_info["job"], changes, merge=group is not None)
    return web.Response(status=201)


@routes.delete("/v1/policy/{job}")
@routes.delete("/v1/policy/{job}/{group}")
@on_the_leader
async def delete_policy(request: web.Request, scaler: Scaler) -> web.Response:
    _require_api_engine(scaler)
    job, group = request.match_info["job"], request.match_info.get("group")
    await scaler.write_policies(job, {group: None} if group else {}, merge=bool(group))
    return web.Response(status=204)


def _require_api_engine(scaler: Scaler) -> None:
    if scaler.options.source != "api":
        raise Refusal(405, "the API policy engine is not enabled")


@routes.post("/v1/scale/{direction:in|out}/{job}/{group}")
@routes.put("/v1/scale/{direction:in|out}/{job}/{group}")
@takes("count")
@on_the_leader
async def scale(request: web.Request, scaler: Scaler) -> web.Response:
    try:
        body = json.loads(await request.read() or "null") or {}
        fields = {key.lower(): value for key, value in body.items()}
        for key in fields:
            if key == "count":
                raise ValueError("give the count in the address, as ?count=N")
            if key != "meta":
                raise ValueError(f"unknown field '{key:.100}'; {suggest(key, ['Meta'])}")
        meta = fields.get("meta") or {}
        if not all(isinstance(value, str) for value in meta.values()):
            raise ValueError("every value of Meta must be text")
    except (ValueError, AttributeError, RecursionError) as error:
        return plain(400, f'the body must be like {{"Meta": {{"key": "value"}}}}: {error}')
    count, path = request.query.get("count", ""), request.match_info
    if count and not re.fullmatch("-?[0-9]{1,9}", count):
        return plain(400, f"count cannot be '{count:.100}'; it must be a whole number")
    # To Sherpa, a count that is not positive means the policy's step.
    step = int(count) if count.isdigit() else None
    event = await scaler.scale(path["job"], path["group"], path["direction"], step, meta)
    return json_response({"ID": event.id, "EvaluationID": event.eval_id}, 201)


def _events_json(scalings: Iterable[Scaling]) -> dict[str, Any]:
    return {scaling.event.id: {scaling.group: scaling.event} for scaling in scalings}


@routes.get("/v1/scale/status")
@takes("latest")
@on_the_leader
async def list_events(request: web.Request, scaler: Scaler) -> web.Response:
    if (latest := request.query.get("latest") or "false") not in TRUE_WORDS + FALSE_WORDS:
        return plain(400, f"latest cannot be '{latest:.100}'; it must be true or false")
    if latest in TRUE_WORDS:
        return json_response(_events_json(scaler.latest.values.values()))
    return json_response(_events_json(scaler.journal.group_scalings()))


@routes.get("/v1/scale/status/{id}")
@on_the_leader
async def read_event(request: web.Request, scaler: Scaler) -> web.Response:
    try:
        wanted = str(uuid.UUID(request.match_info["id"]))
    except ValueError:
        return plain(500, f"uuid: incorrect UUID length: {request.match_info['id']}")
    if found := _events_json(scaler.journal.group_scalings()).get(wanted):
        return json_response(found)
    raise web.HTTPNotFound


@routes.get("/v1/system/health")
async def health(request: web.Request) -> web.Response:
    return json_response({"status": "ok"})


@routes.get("/v1/system/info")
async def info(request: web.Request) -> web.Response:
    context = request.app[SHERPA]
    engine = _ENGINES[context.options.source if context.scaler else "none"]
    if context.options.reads_blocks:
        engine += ", and Nomad Scaling Blocks"
    return json_response(
        {
            "NomadAddress": context.scaler.address if context.scaler else "",
            "PolicyEngine": engine,
            "StorageBackend": "Nomad Variables" if context.scaler else "In Memory",
            "InternalAutoScalingEngine": context.options.autoscale,
            "StrictPolicyChecking": context.options.strict,
        }
    )


@routes.get("/v1/system/leader")
async def leader(request: web.Request) -> web.Response:
    context = request.app[SHERPA]
    leadership = context.scaler.leadership if context.scaler else None
    address = (leadership.leader_address or "") if leadership else context.address
    return json_response(
        {
            "IsSelf": leadership is None or leadership.is_leader,
            "HAEnabled": leadership is not None,
            "LeaderAddress": address.partition("://")[2],
            "LeaderClusterAddress": address,
        }
    )


@routes.get("/v1/system/metrics")
@takes("format")
async def system_metrics(request: web.Request) -> web.Response:
    if (wanted := request.query.get("format") or "json") not in ("json", "prometheus"):
        return plain(400, f"format cannot be '{wanted:.100}'; it must be json or prometheus")
    if wanted == "prometheus":
        return await request.app[SHERPA].exposition(request)
    return json_response(_as_go_metrics(request.app[SHERPA].metrics()))


def _as_go_metrics(families: Iterable[Metric]) -> dict[str, object]:
    gauges, counters = [], []
    per_event = {"Rate": 0, "Min": 1, "Max": 1, "Mean": 1, "Stddev": 0}
    for family in families:
        for name, labels, value, *_ in family.samples:
            entry = {"Name": name, "Labels": labels}
            if family.type == "counter":
                counters.append(entry | {"Count": int(value), "Sum": value} | per_event)
            else:
                gauges.append(entry | {"Value": value})
    now = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S +0000 UTC")
    return {"Timestamp": now, "Gauges": gauges, "Points": [], "Counters": counters, "Samples": []}
