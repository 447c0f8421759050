"""What the server's own routes share with Sherpa's: forms of reply, and declared parameters."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

H = TypeVar("H", bound=Handler)

PARAMETERS: dict[Handler, tuple[str, ...]] = {}


def takes(*names: str) -> Callable[[H], H]:
    """Declare a handler's query parameters. A handler without this takes none."""

    def declare(handler: H) -> H:
        PARAMETERS[handler] = names
        return handler

    return declare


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
