"""What all pages share."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from yurt.base.errors import InputError
from yurt.server.context import CONTEXT, Context
from yurt.server.parameters import BadParameter, Query
from yurt.server.views.rendering import STATIC, render
from yurt.server.views.terminal import colour_rules

Values = dict[str, Any]
Handler = Callable[[web.Request], Awaitable[web.Response]]

routes = web.RouteTableDef()
routes.static("/ui/static", STATIC)


@routes.get("/")
@routes.get("/ui/")
async def root(request: web.Request) -> web.Response:
    return web.Response(status=303, headers={"Location": "/ui"})


@routes.get("/ui/colours.css")
async def colours(request: web.Request) -> web.Response:
    return web.Response(text=colour_rules(), content_type="text/css")


def page(values_of: Callable[[Context, Query], Awaitable[tuple[str, Values]]]) -> Handler:
    """`values_of` gives a template's name, and what to fill it with."""

    async def handle(request: web.Request) -> web.Response:
        context, status = request.app[CONTEXT], 200
        try:
            template, values = await values_of(context, {**request.query, **request.match_info})
        except InputError as error:
            status = 400 if isinstance(error, BadParameter) else 404
            template, values = "error.html", {"error": str(error), "status": status}
        frame = {"context": context, "path": request.rel_url.raw_path, "query": dict(request.query)}
        html = render(template, now=time.time(), **frame | values)
        body = html.encode(errors="replace")
        return web.Response(status=status, body=body, content_type="text/html", charset="utf-8")

    return handle
