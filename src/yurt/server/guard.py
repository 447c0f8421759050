"""Who may ask the server what."""

import base64
import hmac
import ipaddress
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Middleware

MAX_BODY_BYTES = 1 << 20
_OPEN_PATHS = ("/v1/system/health",)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def plain(status: int, text: str, why: str = "") -> web.Response:
    """As Go writes an error. Clients compare the text, so anything more goes in a header."""
    headers = (
        {"X-Yurt-Reason": " ".join(why.split()).encode("ascii", "replace").decode()} if why else {}
    )
    return web.Response(status=status, text=f"{text}\n", headers=headers)


def guard(token: str | None, names: Collection[str], *, on_loopback: bool) -> Middleware:
    """`names` are the host names by which browsers may call a server that has no token."""

    @web.middleware
    async def check(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        is_browser = request.headers.get("User-Agent", "").startswith("Mozilla")
        response: web.StreamResponse
        if _is_from_another_origin(request):
            response = plain(403, "requests from other origins are refused")
        elif not token and (on_loopback or is_browser) and not _is_known_host(request.host, names):
            # A page could point its own name at this server, and so pass for the same origin.
            response = plain(403, "this host name is not known; add it with --allow-host")
        elif (
            token
            and request.path not in _OPEN_PATHS
            and not hmac.compare_digest(_offered(request), token.encode())
        ):
            response = plain(401, "a token is needed, as a bearer token or as the password")
            response.headers["WWW-Authenticate"] = 'Basic realm="yurt"'
        else:
            try:
                response = await handler(request)
            except web.HTTPNotFound:
                response = plain(404, "404 page not found")
        response.headers.update(_HEADERS)
        return response

    return check


def _is_from_another_origin(request: web.Request) -> bool:
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2] != request.host:
        return True
    follows_a_link = request.method == "GET" and request.headers.get("Sec-Fetch-Mode") == "navigate"
    return (
        request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not follows_a_link
    )


def _is_known_host(header: str, names: Collection[str]) -> bool:
    host = ""
    with suppress(ValueError):
        host = urlsplit(f"//{header}").hostname or ""
        return bool(ipaddress.ip_address(host))
    return host == "localhost" or host in names


def _offered(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        return (
            base64.b64decode(value).partition(b":")[2]
            if scheme.lower() == "basic"
            else value.encode()
        )
    return b""
