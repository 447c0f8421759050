"""Talks to a server: yurt's, or Sherpa's."""

import asyncio
import json
import os
import ssl
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

import click

from yurt.base.errors import InputError, YurtError
from yurt.base.text import refuse_special_files
from yurt.cli import terminal
from yurt.cli.statuses import FAILED
from yurt.net.addresses import base_url
from yurt.net.proxies import Route

if TYPE_CHECKING:
    from yurt.net.http import Reply


class Refused(YurtError):
    """The server understood, and said no."""


def path_of(*parts: str | None) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts if part is not None)


@dataclass(frozen=True)
class Client:
    address: str
    tls: ssl.SSLContext
    token: str | None = None

    def ask(self, method: str, path: str, body: object = None) -> Any:
        return asyncio.run(self._ask(method, path, body))

    async def _ask(self, method: str, path: str, body: object) -> Any:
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


def token_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def read(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
        # Read here, since click takes an empty variable for one that is not set.
        token = os.environ.get("YURT_TOKEN") if given is None else given
        if token is not None and not token.strip():
            source = "$YURT_TOKEN" if given is None else "--token"
            raise InputError(f"{source} is empty; give a secret, or leave it out")
        return token

    return click.option("--token", callback=read, help=help)


def with_client(action: Callable[..., Any]) -> Callable[..., Any]:
    """Adds Sherpa's flags for reaching a server, and gives the action a Client."""

    @click.option(
        "--addr",
        envvar=["YURT_ADDR", "SHERPA_ADDR"],
        default="http://127.0.0.1:8000",
        help="Default: $YURT_ADDR, or http://127.0.0.1:8000.",
    )
    @token_option("Default: $YURT_TOKEN.")
    @click.option(
        "--client-ca-path", envvar="SHERPA_CLIENT_CA_PATH", help="Trust this certificate authority."
    )
    @click.option(
        "--client-cert-path",
        envvar="SHERPA_CLIENT_CERT_PATH",
        help="Present this client certificate.",
    )
    @click.option(
        "--client-cert-key-path",
        envvar="SHERPA_CLIENT_CERT_KEY_PATH",
        help="The certificate's key.",
    )
    @wraps(action)
    def run(
        addr: str,
        token: str | None,
        client_ca_path: str | None,
        client_cert_path: str | None,
        client_cert_key_path: str | None,
        **flags: Any,
    ) -> Any:
        files = [client_ca_path]  # Python's errors do not name them.
        try:
            refuse_special_files(client_ca_path)
            tls = ssl.create_default_context(cafile=client_ca_path)
            if client_cert_path:
                files = [client_cert_path, client_cert_key_path]
                refuse_special_files(*files)
                tls.load_cert_chain(client_cert_path, client_cert_key_path)
        except OSError as error:
            named = " and ".join(filter(None, files))
            raise InputError(f"cannot use the certificates in {named}: {error.strerror}") from None
        try:
            return action(Client(addr, tls, token), **flags)
        except Refused as refusal:
            terminal.notice(str(refusal))
            return FAILED

    return run
