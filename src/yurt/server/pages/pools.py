"""Why a pool or a Nomad group scaled, or did not."""

import math
import time
from datetime import UTC, datetime
from typing import NamedTuple

from aiohttp import web

from yurt.base.errors import InputError
from yurt.model.reasons import members as reasons
from yurt.model.scaling import ScalingPolicy
from yurt.policy.scaling.decide import ScalingDecision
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
    status: PoolStatus | None  # A Nomad group has none.
    decision: ScalingDecision | None
    state: str
    trouble: str | None


def pool_summaries(context: Context) -> list[Summary]:
    """Every pool and group, those in trouble first."""
    service = context.pools
    names = {*service.controller.project.pools, *service.statuses, *context.journal.latest}
    found = (_summary(context, name) for name in names)
    return sorted(found, key=lambda row: (not row.trouble, not row.status, row.name))


def _summary(context: Context, name: str) -> Summary:
    service, decision = context.pools, context.journal.latest.get(name)
    status, trouble = service.statuses.get(name), service.refusals.get(name)
    state = "held" if name in context.journal.holds else "judged" if decision else "not judged"
    if status or name in service.controller.project.pools:
        if not status or service.is_stale(name):
            state, trouble = "not seen", "the server has no recent word of its members"
        else:
            state = "ready" if status.ready else "not ready" if status.up else "down"
            if status.halted:
                trouble = reasons.update_halted(status.halted).text
            elif status.up and not status.ready:
                trouble = status.missing()[0]
    if decision and name in context.journal.holds:
        trouble = trouble or decision.reason.text
    return Summary(name, status, decision, state, trouble)


@routes.get("/ui/pools")
@page
async def pools(context: Context, query: Query) -> tuple[str, Values]:
    name = query.get("name", "").strip().lower()
    found = [row for row in pool_summaries(context) if name in row.name.lower()]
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
    events, policy = (
        context.journal.events(name, MOST_MARKS) if name else [],
        _policy(context, name),
    )
    is_pool = bool(name) and context.pools.is_pool(name)
    if not (is_pool or policy or points or events or summary.decision):
        raise InputError(f"this server knows no pool or group '{name}'")
    is_current = context.journal.is_current(name, now)
    roster = context.pools.controller.last_seen.get(name)
    return "pool.html", {
        "pool": summary,
        "is_pool": is_pool,
        "roster": roster,
        "policy": policy,
        "thresholds": pool_charts.thresholds_of(policy) if policy else {},
        "unit_of": pool_charts.unit_of,
        "is_current": is_current,
        "period": period,
        "periods": PERIODS,
        "charts": pool_charts.charts_of(points, policy, events, now, is_current=is_current),
        "page": page_of(summary.status.members if summary.status else [], window_of(query, ROWS)),
        **_events(context, name, query),
    }


def _policy(context: Context, name: str) -> ScalingPolicy | None:
    """The policy in force, also on a server that stands by and so decides nothing."""
    if policy := context.journal.policies.get(name):
        return policy
    if roster := context.pools.controller.last_seen.get(name):
        return roster.pool.scale
    return context.scaler.policy_of(name) if context.scaler else None


def _events(context: Context, name: str | None, query: Query) -> Values:
    until = moment(query, "until")
    events = context.journal.events(name, EVENT_ROWS + 1, until.timestamp() if until else math.inf)
    # A time in an address has only microseconds, so the next page begins half-way to its first.
    between = sum(event.time for event in events[-2:]) / 2 if events[EVENT_ROWS:] else None
    older = between and datetime.fromtimestamp(between, UTC).isoformat()
    return {"events": events[:EVENT_ROWS], "older": older}
