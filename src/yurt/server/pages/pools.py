"""Why a pool or a Nomad group scaled, or did not."""

import math
import time
from datetime import UTC, datetime
from typing import NamedTuple

from aiohttp import web

from yurt.base.errors import InputError
from yurt.model.scaling import ScalingPolicy
from yurt.policy.scaling.decide import Decision
from yurt.pools.status import PoolStatus
from yurt.scaling.journal import DAY, HOUR
from yurt.server.context import Context
from yurt.server.pages.frame import Values, page
from yurt.server.parameters import BadParameter, Query, moment, page_of, window_of
from yurt.server.views import pool_charts

ROWS = 50
EVENT_ROWS = 20
MOST_MARKS = 200
PERIODS = {"15m": HOUR / 4, "1h": HOUR, "6h": 6 * HOUR, "24h": DAY}

routes = web.RouteTableDef()


class Summary(NamedTuple):
    name: str
    status: PoolStatus | None  # None for a Nomad group.
    decision: Decision | None
    state: str
    trouble: str | None


def pool_summaries(context: Context) -> list[Summary]:
    """Those in trouble first."""
    names = {
        *context.pools.controller.project.pools,
        *context.pools.statuses,
        *context.journal.latest,
    }
    found = (_summary(context, name) for name in names)
    return sorted(found, key=lambda each: (not each.trouble, not each.status, each.name))


def _summary(context: Context, name: str) -> Summary:
    service, decision = context.pools, context.journal.latest.get(name)
    status, trouble = service.statuses.get(name), service.refusals.get(name)
    state = "held" if name in context.journal.holds else "judged" if decision else "not judged"
    if status or name in service.controller.project.pools:
        state = (
            "ready" if status and status.ready else "not ready" if status and status.up else "down"
        )
        if not status or service.is_stale(name):
            state, trouble = "not seen", "the server has no recent word of its members"
        elif status.halted:
            trouble = f"its update is halted: {status.halted}"
        elif state == "not ready":
            trouble = status.missing()[0]
    if decision and name in context.journal.holds:
        trouble = trouble or decision.reason
    return Summary(name, status, decision, state, trouble)


@routes.get("/ui/pools")
@page
async def pools(context: Context, query: Query) -> tuple[str, Values]:
    name = query.get("name", "").strip().lower()
    found = [each for each in pool_summaries(context) if name in each.name.lower()]
    return "pools.html", {
        "page": page_of(found, window_of(query, ROWS)),
        **_events(context, None, query),
    }


@routes.get("/ui/pools/{group}")
@routes.get("/ui/scaling")
@page
async def pool(context: Context, query: Query) -> tuple[str, Values]:
    name, period, now = query.get("group", ""), query.get("period") or "1h", time.time()
    if period not in PERIODS:
        raise BadParameter("period", period, f"choose from {', '.join(PERIODS)}")
    summary, points = _summary(context, name), context.journal.points(name, PERIODS[period])
    events, policy = context.events(name, MOST_MARKS) if name else [], _policy(context, name)
    if not (policy or points or summary.state != "not judged" or any(x.subject for x in events)):
        raise InputError(f"this server knows no pool or group '{name}'")
    is_watched = context.journal.is_watching(name, now)
    roster = context.pools.controller.last_seen.get(name)
    return "pool.html", {
        "pool": summary,
        "roster": roster,
        "policy": policy,
        "thresholds": pool_charts.thresholds_of(policy) if policy else {},
        "unit_of": pool_charts.unit_of,
        "is_watched": is_watched,
        "period": period,
        "periods": PERIODS,
        "charts": pool_charts.charts_of(points, policy, events, now, is_watched=is_watched)
        if points
        else [],
        "page": page_of(summary.status.members if summary.status else [], window_of(query, ROWS)),
        **_events(context, name, query),
    }


def _policy(context: Context, name: str) -> ScalingPolicy | None:
    """The one in force, also on a server that stands by and so decides nothing."""
    if policy := context.journal.policies.get(name):
        return policy
    if roster := context.pools.controller.last_seen.get(name):
        return roster.pool.scale
    job, _, group = name.rpartition(":")
    return context.scaler.policies.get(job, {}).get(group) if context.scaler else None


def _events(context: Context, name: str | None, query: Query) -> Values:
    until = moment(query, "until")
    events = context.events(name, EVENT_ROWS + 1, until.timestamp() if until else math.inf)
    # A time in an address has only microseconds, so the next page begins half-way to its first.
    between = sum(each.time for each in events[-2:]) / 2 if events[EVENT_ROWS:] else None
    older = between and datetime.fromtimestamp(between, UTC).isoformat()
    return {"events": events[:EVENT_ROWS], "older": older}
