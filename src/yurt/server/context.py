"""What the routes can see."""

from dataclasses import dataclass

import msgspec
from aiohttp import web

from yurt.autoscale.journal import Journal
from yurt.autoscale.records import Scaling
from yurt.autoscale.scaler import Scaler, ScalerOptions
from yurt.pools.service import PoolService
from yurt.pools.status import PoolStatus
from yurt.store.store import Store


@dataclass(kw_only=True)
class Context:
    store: Store
    pools: PoolService
    journal: Journal
    options: ScalerOptions
    address: str = ""
    scaler: Scaler | None = None  # Only with Nomad.

    @property
    def is_leader(self) -> bool:
        return self.scaler is None or self.scaler.leadership.is_leader

    def pool_statuses(self) -> list[PoolStatus]:
        return [status for _, status in sorted(self.pools.statuses.items())]

    def scalings(self) -> list[Scaling]:
        """This server's, and each group's latest whoever made it; the newest first."""
        shared = self.scaler.latest.values.values() if self.scaler else ()
        by_id = {each.event.id: each for each in (*shared, *self.journal.events())}
        return sorted(by_id.values(), key=lambda each: -each.event.time)


CONTEXT = web.AppKey("context", Context)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        status=status, body=msgspec.json.encode(value), content_type="application/json"
    )
