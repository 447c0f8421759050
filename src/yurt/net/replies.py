"""The forms in which the server's routes answer."""

import msgspec
from aiohttp import web


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        status=status, body=msgspec.json.encode(value), content_type="application/json"
    )


def plain(status: int, text: str, why: str = "") -> web.Response:
    """An error as Go writes one. Clients compare the text, so anything more goes in a header."""
    response = web.Response(status=status, text=f"{text}\n")
    if why:
        one_line = " ".join(why.split())
        response.headers["X-Yurt-Reason"] = one_line.encode("ascii", "replace").decode()
    return response
