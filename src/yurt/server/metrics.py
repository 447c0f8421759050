"""Prometheus metrics, made from the present state at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from aiohttp import web
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from yurt.net.nomad.api import Api
from yurt.policy.scaling.decide import ScalingDecision
from yurt.pools.service import PoolService
from yurt.pools.status import STATES, PoolStatus
from yurt.scaling.journal import Journal
from yurt.server.context import Context
from yurt.store.store import Store

Rows = Iterable[tuple[Sequence[str], float]]


def _family(
    name: str, meaning: str, labels: Sequence[str], rows: Rows, *, counts: bool = False
) -> Metric:
    kind = CounterMetricFamily if counts else GaugeMetricFamily
    family = kind(f"yurt_{name}", meaning, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def _by(
    label: str, name: str, meaning: str, rows: Mapping[Any, float], *, counts: bool = False
) -> Metric:
    return _family(name, meaning, [label], (([key], rows[key]) for key in rows), counts=counts)


class Metrics(Collector):
    def __init__(self, context: Context) -> None:
        self._context = context

    async def exposition(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self), headers=headers)

    def collect(self) -> Iterator[Metric]:
        context = self._context
        leads = [((), context.is_leader)]
        yield _family("leader", "1 if this server acts on Nomad's groups.", [], leads)
        yield _by("status", "runs", "Stored runs.", context.store.runs.counts())
        yield from _of_runs(context.store, context.pools.controller.project.name)
        if context.scaler:
            meaning = "Requests to Nomad that failed."
            yield _by("kind", "nomad_errors", meaning, Api.errors, counts=True)
        yield from _of_pools(context.pools)
        yield from _of_scaling(context.journal)
        yield from PROCESS_COLLECTOR.collect()


def _of_runs(store: Store, own_project: str) -> Iterator[Metric]:
    ends = {(project, status): time for project, status, time in store.runs.last_ends()}
    ends.setdefault((own_project, "failed"), 0)
    for run in store.runs.without_end():
        if run.killed and run.kind.has_logs:  # Nothing says when it died.
            began = (run.resumed or run.started).timestamp()
            ends[run.project, "failed"] = max(began, ends.get((run.project, "failed"), 0))
    meaning = "When a run of `yurt run` or `yurt submit` last ended so; 0 if none has."
    yield _family("run_last_end_timestamp_seconds", meaning, ["project", "status"], ends.items())


def _of_pools(service: PoolService) -> Iterator[Metric]:
    # A pool that has never been seen must be there too, for an alert to find.
    unseen = {name: PoolStatus(name=name) for name in service.controller.project.pools}
    pools = (unseen | service.statuses).values()

    def metric(name: str, meaning: str, value: Callable[[PoolStatus], float]) -> Metric:
        return _by("pool", f"pool_{name}", meaning, {pool.name: value(pool) for pool in pools})

    yield metric("up", "1 unless it is down.", lambda pool: pool.up)
    yield metric(
        "ready",
        "1 if enough members were just seen ready.",
        lambda pool: pool.ready and not service.is_stale(pool.name),
    )
    yield metric(
        "members_needed",
        "How many must be ready.",
        lambda pool: pool.needed if pool.members or pool.problem else 0,
    )
    halted = "1 if a member's failure has halted its update."
    yield metric("update_halted", halted, lambda pool: bool(pool.halted))
    rolled_back = "1 if its latest update failed, and it went back to an earlier revision."
    yield metric("update_rolled_back", rolled_back, lambda pool: bool(pool.rolled_back))
    yield metric(
        "last_success_timestamp_seconds",
        "When a pass over it last went well; 0 if none has.",
        lambda pool: service.last_good_pass.get(pool.name, 0),
    )
    restarts = {pool.name: pool.restarts for pool in pools}
    yield _by("pool", "pool_restarts", "Members restarted after a failure.", restarts, counts=True)
    states = Counter({(pool.name, state): 0 for pool in pools for state in STATES})
    states.update((pool.name, member.state) for pool in pools for member in pool.members)
    yield _family("pool_members", "Members of pools.", ["pool", "state"], states.items())


def _of_scaling(journal: Journal) -> Iterator[Metric]:
    def metric(name: str, meaning: str, value: Callable[[ScalingDecision], float]) -> Metric:
        rows = {group: value(decision) for group, decision in journal.latest.items()}
        return _by("group", f"scaling_{name}", meaning, rows)

    errors = dict.fromkeys(journal.latest, 0)
    errors |= {group: len(texts) for group, texts in journal.errors.items()}
    yield _by("group", "scaling_policy_errors", "Errors in its policy.", errors)
    held = {group: group in journal.holds for group in journal.latest}
    yield _by("group", "scaling_held", "1 if it is kept from the count that it needs.", held)
    yield metric("last_decision_timestamp_seconds", "When it was last judged.", attrgetter("time"))
    yield metric("count", "Members when last judged.", attrgetter("count"))
    yield metric("desired", "Members decided on.", attrgetter("desired"))
    signals = {
        (group, vote.signal): vote.value
        for group, decision in journal.latest.items()
        for vote in decision.votes
        if vote.value is not None
    }
    yield _family("scaling_signal", "What was last measured.", ["group", "signal"], signals.items())
    yield metric("unknown_signals", "Signals with data missing.", lambda last: len(last.unknowns))
    labels, totals = ["group", "direction", "status"], journal.totals.items()
    yield _family("scaling_events", "Changes of count.", labels, totals, counts=True)
