"""Read-only JSON routes, and their OpenAPI description. The pages show the same values."""

import codecs
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any, get_type_hints

import msgspec
from aiohttp import web
from msgspec import Struct

from yurt.autoscale.journal import GroupStatus, Point
from yurt.autoscale.records import Scaling
from yurt.errors import InputError
from yurt.pools.status import PoolStatus
from yurt.server.context import CONTEXT, Context, json_response
from yurt.spec.states import Status
from yurt.store.results import AttemptResult, RunResult

MOST_RUNS = 50
LOG_CHUNK = 256 * 1024

Query = Mapping[str, str]
routes = web.RouteTableDef()
_DESCRIBED: dict[str, tuple[Callable[[Context, Query], object], tuple[str, ...]]] = {}


def route(path: str, *parameters: str) -> Callable[[Any], Any]:
    def register(answer: Callable[[Context, Query], object]) -> object:
        async def handle(request: web.Request) -> web.Response:
            try:
                return json_response(
                    answer(request.app[CONTEXT], {**request.query, **request.match_info})
                )
            except InputError as error:
                return json_response({"error": str(error)}, 404)

        routes.get(path)(handle)
        _DESCRIBED[path] = answer, parameters
        return answer

    return register


class LogChunk(Struct):
    text: str
    start: int
    end: int  # The offset to ask for next.
    complete: bool  # Nothing more will come.


class GroupHistory(Struct):
    latest: GroupStatus | None
    points: list[Point]
    events: list[Scaling]


@route("/api/runs")
def runs(context: Context, query: Query) -> list[RunResult]:
    """The newest runs, without their jobs."""
    return context.store.runs.recent(None, MOST_RUNS)


@route("/api/runs/{run}", "run")
def run(context: Context, query: Query) -> RunResult:
    """A run with its jobs and attempts."""
    return context.store.runs.result(query["run"])


@route("/api/runs/{run}/log", "run", "job", "attempt", "service", "offset")
def log(context: Context, query: Query) -> LogChunk:
    """Part of a log: from the offset, or else its end. By default of the last attempt."""
    result = context.store.runs.result(query["run"], only_job=query.get("job", ""))
    attempts = [
        each
        for job in result.jobs
        for each in job.attempts
        if query.get("attempt", "") in ("", str(each.number))
    ]
    if not attempts:
        raise InputError("that run has no such job or attempt")
    source: AttemptResult | None = attempts[-1]
    if (service := query.get("service")) and not (source := attempts[-1].services.get(service)):
        raise InputError("that attempt has no such service")
    assert source
    data, start, size = b"", 0, 0
    with suppress(FileNotFoundError), open(source.log or "", "rb") as file:
        size, offset = file.seek(0, os.SEEK_END), query.get("offset", "")
        start = file.seek(
            min(size, int(offset[:18])) if offset.isdecimal() else max(0, size - LOG_CHUNK)
        )
        data = file.read(LOG_CHUNK)
    has_ended = attempts[-1].outcome is not None or result.status is not Status.RUNNING
    complete = has_ended and start + len(data) >= size
    # A character that is cut in two is left for the next chunk.
    text, used = codecs.utf_8_decode(data, "replace", complete)
    return LogChunk(text, start, start + used, complete)


@route("/api/sizes", "project", "job")
def sizes(context: Context, query: Query) -> list[AttemptResult]:
    """A job's recent attempts over all runs, the oldest first, each with its size and its peak."""
    return context.store.runs.attempts_of(query.get("project", ""), query.get("job", ""))


@route("/api/pools")
def pools(context: Context, query: Query) -> list[PoolStatus]:
    """The pools that this server keeps running."""
    return context.pool_statuses()


@route("/api/scaling")
def scaling(context: Context, query: Query) -> list[GroupStatus]:
    """The latest decision on each scaled group and pool, with what was measured and why."""
    return context.journal.statuses()


@route("/api/scaling/history", "group")
def history(context: Context, query: Query) -> GroupHistory:
    """A group's recent counts and measurements, and its events."""
    name = query.get("group", "")
    latest = next((each for each in context.journal.statuses() if each.name == name), None)
    events = [each for each in context.scalings() if each.group == name]
    if not (latest or events):
        raise InputError("no such group has been judged or scaled")
    return GroupHistory(latest, list(context.journal.points.get(name, ())), events)


@routes.get("/api/openapi.json")
async def openapi(request: web.Request) -> web.Response:
    results = [get_type_hints(answer)["return"] for answer, _ in _DESCRIBED.values()]
    schemas, components = msgspec.json.schema_components(
        results, ref_template="#/components/schemas/{name}"
    )
    paths = {}
    for (path, (answer, parameters)), schema in zip(_DESCRIBED.items(), schemas, strict=True):
        described = [
            {
                "name": name,
                "in": "path" if f"{{{name}}}" in path else "query",
                "required": f"{{{name}}}" in path,
                "schema": {"type": "string"},
            }
            for name in parameters
        ]
        responses = {
            "200": {"description": "Found.", "content": {"application/json": {"schema": schema}}},
            "404": {"description": "There is no such thing."},
        }
        paths[path] = {
            "get": {
                "operationId": answer.__name__,
                "summary": answer.__doc__,
                "parameters": described,
                "responses": responses,
            }
        }
    info = {"title": "yurt", "version": version("yurt")}
    return json_response(
        {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": components}}
    )
