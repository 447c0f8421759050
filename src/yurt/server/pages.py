"""The dashboard: pages made on the server, which load nothing from anywhere else."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from yurt.errors import InputError
from yurt.server import charts, queries
from yurt.server.context import CONTEXT, Context
from yurt.server.queries import Query
from yurt.server.rendering import STATIC, render

MOST_EVENTS = 30

routes = web.RouteTableDef()
routes.static("/ui/static", STATIC)


def page(path: str, template: str) -> Callable[[Any], Any]:
    def register(values: Callable[[Context, Query], dict[str, Any]]) -> object:
        async def handle(request: web.Request) -> web.Response:
            context = request.app[CONTEXT]
            query = {**request.query, **request.match_info}
            try:
                status, html = 200, render(template, context=context, **values(context, query))
            except InputError as error:
                status, html = 404, render("missing.html", context=context, error=str(error))
            return web.Response(status=status, text=html, content_type="text/html")

        routes.get(path)(handle)
        return values

    return register


@routes.get("/")
async def root(request: web.Request) -> web.Response:
    return web.Response(status=303, headers={"Location": "/ui"})


@page("/ui", "overview.html")
def overview(context: Context, query: Query) -> dict[str, Any]:
    return {
        "runs": [
            (run, context.store.runs.status_counts(int(run.run)))
            for run in queries.runs(context, query)
        ],
        "pools": queries.pools(context, query),
        "groups": queries.scaling(context, query),
        "events": context.scalings()[:MOST_EVENTS],
    }


@page("/ui/runs/{run}", "run.html")
def run(context: Context, query: Query) -> dict[str, Any]:
    return {"run": queries.run(context, query)}


@page("/ui/runs/{run}/log", "log.html")
def log(context: Context, query: Query) -> dict[str, Any]:
    return {
        "chunk": queries.log(context, query),
        "run": query["run"],
        "job": query["job"],
        "attempt": query.get("attempt", ""),
        "service": query.get("service", ""),
    }


@page("/ui/sizes", "sizes.html")
def sizes(context: Context, query: Query) -> dict[str, Any]:
    if not (attempts := queries.sizes(context, query)):
        raise InputError("no attempt of that job is stored")
    top = max(max(each.memory_bytes, each.peak_bytes or 0) for each in attempts)
    return {
        "attempts": attempts,
        "top": top,
        "job": query["job"],
        "project": query.get("project", ""),
    }


@page("/ui/scaling", "scaling.html")
def scaling(context: Context, query: Query) -> dict[str, Any]:
    history, lines = queries.history(context, query), {}
    if points := history.points:
        start, end = points[0].time, points[-1].time
        lines["members"] = charts.line(
            [(each.time, each.count) for each in points], start, end, steps=True
        )
        for signal in dict.fromkeys(name for each in points for name, _ in each.values):
            values = [
                (each.time, value)
                for each in points
                for name, value in each.values
                if name == signal
            ]
            unit = "%" if signal in ("cpu", "memory") else ""
            lines[f"{signal} {unit}"] = charts.line(values, start, end)
    return {"history": history, "lines": lines, "group": query["group"]}
