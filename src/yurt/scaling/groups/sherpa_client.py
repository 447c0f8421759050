"""Calls to Sherpa's routes, on a server of yurt's or of Sherpa's."""

import asyncio
import json
import ssl
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from yurt.base.errors import InputError, YurtError
from yurt.net.addresses import base_url
from yurt.net.proxies import Route

if TYPE_CHECKING:
    from yurt.net.http import Reply


class Refused(YurtError):
    """The server understood, and said no."""


@dataclass(frozen=True)
class SherpaClient:
    address: str
    tls: ssl.SSLContext
    token: str | None = None

    def policies(self) -> Any:
        return self._call("GET", ["policies"])

    def policy(self, method: str, job: str, group: str | None, body: object = None) -> Any:
        """GET, POST or DELETE the policy of a job, or of one of its groups."""
        return self._call(method, ["policy", job, group], body=body)

    def scale(self, direction: str, job: str, group: str, count: int, meta: object) -> Any:
        parts = ["scale", direction, job, group]
        return self._call("POST", parts, f"?count={count}", {"Meta": meta})

    def events(self, event: str | None, *, latest: bool) -> Any:
        return self._call("GET", ["scale", "status", event], "?latest=true" if latest else "")

    def system(self, topic: str) -> Any:
        return self._call("GET", ["system", topic])

    def _call(
        self, method: str, parts: Sequence[str | None], query: str = "", body: object = None
    ) -> Any:
        path = "/".join(quote(part, safe="") for part in parts if part is not None)
        return asyncio.run(self._follow(method, f"/v1/{path}{query}", body))

    async def _follow(self, method: str, path: str, body: object) -> Any:
        from yurt.net.http import HttpClient, NoReply  # Slow to import.

        server, headers = base_url(self.address), {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        # A standby redirects to the leader, which needs the token too, and maybe another proxy.
        redirects = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
        for _ in range(4):
            http = HttpClient("server", server, seconds=60, tls=self.tls, exact_paths=True)
            try:
                async with aclosing(http):
                    reply = await http.request(
                        method, path, json=body, headers=headers, allow_redirects=False
                    )
                if reply.status < 300:
                    return json.loads(reply.body or "null")
                if reply.status not in redirects:
                    raise _failure(reply, http.route)
                target = urlsplit(urljoin(server + path, reply.headers.get("Location")))
            except (NoReply, ValueError) as error:
                where = f"{self.address} (--addr){http.route.suffix}"
                raise YurtError(f"cannot use the server at {where}: {error}") from None
            server = f"{target.scheme}://{target.netloc}"
            path = urlunsplit(("", "", target.path, target.query, ""))
        raise YurtError("the servers do not agree on a leader; try again")


def _failure(reply: "Reply", route: Route) -> YurtError:
    text = reply.text[:2000].strip()
    if why := reply.headers.get("X-Yurt-Reason"):
        text += f" ({why})"
    if text == "404 page not found":
        text = "there is no such policy or event"
    if route.proxy and reply.status in (403, 407, 502, 503, 504):
        text = f"{reply.status}{route.suffix}: {text}"
    if reply.status in (400, 422):
        return InputError(text)
    return Refused(text) if reply.status < 500 else YurtError(text)
