"""Prometheus metrics, made from the present state at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from aiohttp import web
from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from yurt.net.nomad.api import Api
from yurt.pools.service import PoolService
from yurt.pools.status import STATES, PoolStatus
from yurt.server.context import CONTEXT, Context

Rows = Iterable[tuple[Sequence[str], float]]


def _gauge(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = GaugeMetricFamily(f"yurt_{name}", meaning, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def _counter(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = CounterMetricFamily(f"yurt_{name}", meaning, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def collect(context: Context) -> Iterator[Metric]:
    yield _gauge(
        "leader", "1 if this server acts on Nomad's groups.", [], [((), context.is_leader)]
    )
    runs = (((status,), count) for status, count in context.store.runs.counts().items())
    yield _gauge("runs", "Stored runs.", ["status"], runs)
    if context.scaler:
        errors = (((kind,), count) for kind, count in Api.errors.items())
        yield _counter("nomad_errors", "Requests to Nomad that failed.", ["kind"], errors)
    yield from _of_pools(context.pools)
    yield from _of_scaling(context)
    yield from PROCESS_COLLECTOR.collect()


def _of_pools(service: PoolService) -> Iterator[Metric]:
    # A pool that has never been seen must be there too, for an alert to find.
    unseen = {name: PoolStatus(name=name) for name in service.controller.project.pools}
    pools = (unseen | service.statuses).values()

    def rows(value: Callable[[PoolStatus], float]) -> Rows:
        return (((pool.name,), value(pool)) for pool in pools)

    gauges: dict[str, tuple[str, Callable[[PoolStatus], float]]] = {
        "up": ("1 unless it is down.", lambda pool: pool.up),
        "ready": (
            "1 if enough members were just seen ready.",
            lambda pool: pool.ready and not service.is_stale(pool.name),
        ),
        "members_needed": (
            "How many must be ready.",
            lambda pool: pool.needed * bool(pool.members or pool.problem),
        ),
        "update_halted": (
            "1 if a member's failure has halted its update.",
            lambda pool: bool(pool.halted),
        ),
        "last_success_timestamp_seconds": (
            "When a pass over it last went well; 0 if none has.",
            lambda pool: service.last_good_pass.get(pool.name, 0),
        ),
    }
    for name, (meaning, value) in gauges.items():
        yield _gauge(f"pool_{name}", meaning, ["pool"], rows(value))
    restarts = rows(lambda pool: pool.restarts)
    yield _counter("pool_restarts", "Members restarted after a failure.", ["pool"], restarts)
    states = Counter({(pool.name, state): 0 for pool in pools for state in STATES})
    states.update((pool.name, member.state) for pool in pools for member in pool.members)
    yield _gauge("pool_members", "Members of pools.", ["pool", "state"], states.items())


def _of_scaling(context: Context) -> Iterator[Metric]:
    decisions = context.journal.latest
    signals = {
        (group, vote.signal): vote.value
        for group, decision in decisions.items()
        for vote in decision.votes
        if vote.value is not None
    }
    held = (((group,), group in context.journal.holds) for group in decisions)
    yield _gauge("scaling_held", "1 if it is kept from the count that it needs.", ["group"], held)
    times = (((group,), each.time) for group, each in decisions.items())
    yield _gauge(
        "scaling_last_decision_timestamp_seconds", "When it was last judged.", ["group"], times
    )
    yield _gauge(
        "scaling_count",
        "Members when last judged.",
        ["group"],
        (((group,), each.count) for group, each in decisions.items()),
    )
    yield _gauge(
        "scaling_desired",
        "Members decided on.",
        ["group"],
        (((group,), each.desired) for group, each in decisions.items()),
    )
    yield _gauge("scaling_signal", "What was last measured.", ["group", "signal"], signals.items())
    unknown = (
        ((group,), sum(vote.value is None for vote in each.votes))
        for group, each in decisions.items()
    )
    yield _gauge("scaling_unknown_signals", "Signals with data missing.", ["group"], unknown)
    labels, totals = ["group", "direction", "status"], context.journal.totals.items()
    yield _counter("scaling_events", "Changes of count.", labels, totals)


class _Scrape(Collector):
    def __init__(self, context: Context) -> None:
        self._context = context

    def collect(self) -> Iterable[Metric]:
        return collect(self._context)


async def exposition(request: web.Request) -> web.Response:
    registry = CollectorRegistry()
    registry.register(_Scrape(request.app[CONTEXT]))
    return web.Response(
        body=generate_latest(registry),
        headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
    )


def as_sherpas(context: Context) -> dict[str, object]:
    """The same, in the shape of Go's in-memory metrics."""
    gauges, counters = [], []
    per_event = {"Rate": 0, "Min": 1, "Max": 1, "Mean": 1, "Stddev": 0}
    for family in collect(context):
        for sample in family.samples:
            entry = {"Name": sample.name, "Labels": sample.labels}
            if family.type == "counter":
                counters.append(
                    entry | {"Count": int(sample.value), "Sum": sample.value} | per_event
                )
            else:
                gauges.append(entry | {"Value": sample.value})
    now = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S +0000 UTC")
    return {"Timestamp": now, "Gauges": gauges, "Points": [], "Counters": counters, "Samples": []}
