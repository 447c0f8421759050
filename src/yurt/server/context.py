"""What the routes can see."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

import msgspec
from aiohttp import web

from yurt.base.errors import InputError
from yurt.model.results import RunResult
from yurt.pools.service import PoolService
from yurt.pools.status import PoolStatus
from yurt.scaling.groups.records import Scaling
from yurt.scaling.groups.scaler import Scaler, ScalerOptions
from yurt.scaling.journal import DAY, Journal
from yurt.server.memo import Answer, Memo
from yurt.server.views.size_tables import SizeTable, size_table
from yurt.server.views.waterfall import Waterfall, waterfall_of
from yurt.store.history import EventKind, PoolEvent
from yurt.store.store import Store


@dataclass(kw_only=True)
class Context:
    store: Store
    pools: PoolService
    journal: Journal
    options: ScalerOptions
    address: str = ""
    scaler: Scaler | None = None  # Only a server with Nomad has one.

    @property
    def is_leader(self) -> bool:
        return self.scaler is None or self.scaler.leadership.is_leader

    @cached_property
    def _memo(self) -> Memo:
        return Memo(self.store.folder)

    async def waterfall(self, run: RunResult) -> Answer[Waterfall]:
        return await self._memo.get(
            ("run", run.run, run.resumed, run.ended, run.killed),
            lambda store: waterfall_of(store, store.runs.result(run.run)),
            is_final=bool(run.ended or run.killed),
        )

    async def sizes(self, project: str) -> Answer[SizeTable]:
        if not self.store.search.has_project(project):
            raise InputError(f"nothing is stored of a project '{project}'")
        return await self._memo.get(
            ("sizes", project),
            lambda store: size_table(store, project, store.search.latest_file(project)),
        )

    def pool_statuses(self) -> list[PoolStatus]:
        return [status for _, status in sorted(self.pools.statuses.items())]

    def scalings(self, group: str | None = None) -> list[Scaling]:
        """This server's scalings of the last day and each group's latest, the newest first."""
        return self._with_shared(self.journal.scalings(group, time.time() - DAY), group)

    def events(self, group: str | None, most: int, before: float = math.inf) -> list[PoolEvent]:
        """The events and scalings of one pool or group, or of all; the newest first."""
        scalings = self._with_shared(self.journal.scalings(group, 0, before, most), group)
        events = [*map(_as_event, scalings), *self.journal.events(group, before, most)]
        return sorted((x for x in events if x.time < before), key=lambda x: -x.time)[:most]

    def _with_shared(self, own: list[Scaling], group: str | None) -> list[Scaling]:
        shared = self.scaler.latest.values.values() if self.scaler else ()
        by_id = {each.event.id: each for each in (*shared, *own) if group in (None, each.group)}
        return sorted(by_id.values(), key=lambda each: -each.event.time)


def _as_event(scaling: Scaling) -> PoolEvent:
    event = scaling.event
    kind = EventKind.BY_HAND if event.source == "API" else EventKind.SCALED
    kind = kind if event.status == "Completed" else EventKind.FAILED
    text = f"{scaling.before} → {scaling.after}: {scaling.reason}"
    return PoolEvent(scaling.group, event.time / 1e9, kind, text)


CONTEXT = web.AppKey("context", Context)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        status=status, body=msgspec.json.encode(value), content_type="application/json"
    )
