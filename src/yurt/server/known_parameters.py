"""Refuses a query parameter that its route of the API would not read."""

from aiohttp import web
from aiohttp.typedefs import Handler

from yurt.base.errors import suggest
from yurt.net.replies import PARAMETERS, json_response, plain


@web.middleware
async def refuse_others(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_api = request.path.startswith(("/api/", "/v1/", "/metrics"))
    is_routed = request.match_info.http_exception is None
    if not (is_api and is_routed and (problem := _problem_with(request))):
        return await handler(request)
    if request.path.startswith("/api/"):
        return json_response({"error": problem}, 400)
    return plain(400, problem)


def _problem_with(request: web.Request) -> str | None:
    known = PARAMETERS.get(request.match_info.handler, ())
    for name in request.query:
        if name not in known:
            fix = suggest(name, known) if known else "this route takes none"
            return f"unknown parameter '{name:.100}'; {fix}"
        if len(request.query.getall(name)) > 1:
            return f"the parameter '{name}' is given more than once; keep one"
    return None
