"""Consul's catalog, reached by the variables that Consul's own client reads."""

import json
import os
from pathlib import Path
from typing import Any

from yurt.base.errors import YurtError
from yurt.base.text import refuse_special_files
from yurt.net.addresses import base_url, basic_auth
from yurt.net.http import HttpClient, NoReply
from yurt.net.tls import flag, tls_context


class Catalog:
    """A short-lived client, since an agent may renew the token's file."""

    def __init__(self, address: str) -> None:
        env = os.environ
        address = base_url(address, "https" if flag(env, "CONSUL_HTTP_SSL") else "http")
        self._http = HttpClient(
            "Consul",
            address,
            seconds=5,
            headers=_credentials(),
            tls=tls_context(env, "CONSUL") if address.startswith("https://") else None,
            server_name=env.get("CONSUL_TLS_SERVER_NAME", "").partition(":")[0] or None,
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def replace_nodes(self, meta: str, nodes: dict[str, dict[str, Any]]) -> None:
        """Make these the only nodes that have the metadata KEY:VALUE. Raises YurtError."""
        listed = await self._call("GET", "nodes", params={"node-meta": meta})
        for name in {node["Node"] for node in listed} - nodes.keys():
            await self._call("PUT", "deregister", json={"Node": name})
        for name, entry in nodes.items():
            await self._call("PUT", "register", json={"Node": name, **entry})

    async def _call(self, method: str, name: str, **options: Any) -> Any:
        try:
            reply = await self._http.request(method, f"/v1/catalog/{name}", **options)
            if reply.status < 400:
                return json.loads(reply.body) if method == "GET" else None
            cause = f"{reply.status} {reply.reason}"
            if reply.status == 403:
                cause += "; check CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE"
        except NoReply as error:
            cause = str(error)
        except ValueError:
            cause = "it does not answer as Consul does"
        raise YurtError(f"{cause}{self._http.route.suffix}")


def _credentials() -> dict[str, str]:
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
        headers["Authorization"] = basic_auth(login if ":" in login else f"{login}:")
    return headers
