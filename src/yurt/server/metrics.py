"""Prometheus metrics, made from the present state at each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from aiohttp import web
from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from yurt.server.context import CONTEXT, Context

Rows = Iterable[tuple[Sequence[str], float]]


def _gauge(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = GaugeMetricFamily(f"yurt_{name}", meaning, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def collect(context: Context) -> Iterator[Metric]:
    decisions, pools = context.journal.latest, context.pool_statuses()
    signals = {
        (group, vote.signal): vote.value
        for group, decision in decisions.items()
        for vote in decision.votes
        if vote.value is not None
    }
    states = Counter((pool.name, member.state) for pool in pools for member in pool.members)
    yield _gauge(
        "leader", "1 if this server acts on Nomad's groups.", [], [((), context.is_leader)]
    )
    yield _gauge(
        "runs",
        "Stored runs.",
        ["status"],
        (((status,), count) for status, count in context.store.runs.counts().items()),
    )
    yield _gauge(
        "pool_ready",
        "1 if enough members are ready.",
        ["pool"],
        (((pool.name,), pool.ready) for pool in pools),
    )
    yield _gauge("pool_members", "Members of pools.", ["pool", "state"], states.items())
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
    events = CounterMetricFamily(
        "yurt_scaling_events", "Changes of count.", labels=["group", "direction", "status"]
    )
    for labels, total in context.journal.totals.items():
        events.add_metric(labels, total)
    yield events
    yield from PROCESS_COLLECTOR.collect()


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
