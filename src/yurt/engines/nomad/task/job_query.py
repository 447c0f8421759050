"""Tells workers when their Nomad job may have changed.

One blocking query covers all of a run's jobs. Unlike the event stream it always gives the present
state, so nothing is missed across a reconnection.
"""

import asyncio
from contextlib import suppress

from yurt.base.errors import YurtError
from yurt.net.nomad.api import Api

PAUSE = 0.1  # Seconds between queries, so that a burst of changes costs one.


class JobQuery:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._changed: dict[str, asyncio.Event] = {}
        self._queries: dict[str, asyncio.Task[None]] = {}

    def follow(self, job_id: str, prefix: str) -> asyncio.Event:
        """Jobs whose ids start with the same `prefix` share a query."""
        if prefix not in self._queries:
            self._queries[prefix] = asyncio.create_task(self._query(prefix))
        return self._changed.setdefault(job_id, asyncio.Event())

    def forget(self, job_id: str) -> None:
        self._changed.pop(job_id, None)

    async def close(self) -> None:
        for query in self._queries.values():
            query.cancel()
        await asyncio.gather(*self._queries.values(), return_exceptions=True)

    async def _query(self, prefix: str) -> None:
        index, before = 0, dict[str, object]()
        while True:
            # Each worker also polls its own job, and reports any error.
            with suppress(YurtError):
                jobs, index = await self._api.get_indexed(
                    "/v1/jobs", prefix=prefix, index=str(index)
                )
                now: dict[str, object] = {job["ID"]: _milestones(job) for job in jobs or ()}
                for job_id, changed in self._changed.items():
                    if now.get(job_id, ()) != before.get(job_id, ()):
                        changed.set()
                before = now
            await asyncio.sleep(PAUSE)


def _milestones(job: dict[str, object]) -> tuple[object, ...]:
    """The counts of a job's allocations by state. Empty until it has one, or is stopped."""
    summary = job.get("JobSummary")
    groups = summary["Summary"].values() if isinstance(summary, dict) else ()
    counts = tuple(
        group.get(name, 0)
        for group in groups
        for name in ("Starting", "Running", "Complete", "Failed", "Lost", "Unknown")
    )
    return (job["Stop"], *counts) if job["Stop"] or any(counts) else ()
