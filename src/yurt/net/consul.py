"""Consul's catalog, reached by the variables that Consul's own client reads."""

import base64
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from yurt.base.errors import YurtError
from yurt.base.text import refuse_special_files
from yurt.net.addresses import base_url
from yurt.net.proxies import route_to
from yurt.net.tls import flag, tls_context

_log = logging.getLogger(__name__)


@asynccontextmanager
async def catalog(address: str) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
    """Gives a function that makes one request, and raises YurtError."""
    env, connector, tls = os.environ, None, dict[str, Any]()
    base = base_url(address, "https" if flag(env, "CONSUL_HTTP_SSL") else "http")
    headers = _credentials()  # With each request: aiohttp shows a session's own to the proxy.
    if base.startswith("unix://"):
        base, connector = "http://localhost", aiohttp.UnixConnector(base.removeprefix("unix://"))
    elif base.startswith("https://"):
        name = env.get("CONSUL_TLS_SERVER_NAME", "").partition(":")[0]
        tls = {"ssl": tls_context(env, "CONSUL"), "server_hostname": name or None}
    route = route_to(base)

    async def call(method: str, name: str, **options: Any) -> Any:
        path = f"/v1/catalog/{name}"
        try:
            async with session.request(
                method, base + path, headers=headers, proxy=route.proxy, **tls, **options
            ) as reply:
                _log.debug("%s %s %s: %s", method, path, route, reply.status)
                if reply.ok:
                    return await reply.json() if method == "GET" else None
                cause = f"{reply.status} {reply.reason}"
                cause += "; check CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE" * (
                    reply.status == 403
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            _log.debug("%s %s %s: %s", method, path, route, cause := type(error).__name__)
            if isinstance(error, OSError):  # The text of others may have the proxy's password.
                cause = str(error) or "timed out"
        raise YurtError(f"{cause}{route.suffix}")

    timeout = aiohttp.ClientTimeout(5)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield call


def _credentials() -> dict[str, str]:
    """The token's file is read each time, since an agent may renew it."""
    token, headers = os.environ.get("CONSUL_HTTP_TOKEN"), {}
    if file := os.environ.get("CONSUL_HTTP_TOKEN_FILE"):
        try:
            refuse_special_files(file)
            token = Path(file).read_text(errors="replace").strip() or token
        except OSError as error:
            raise YurtError(
                f"cannot read CONSUL_HTTP_TOKEN_FILE ({file}): {error.strerror}"
            ) from None
    if token:
        headers["X-Consul-Token"] = token
    if login := os.environ.get("CONSUL_HTTP_AUTH"):
        login += "" if ":" in login else ":"
        headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
    return headers
