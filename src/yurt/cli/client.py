"""Talks to a server: yurt's, or Sherpa's."""

import json
import logging
import os
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any
from urllib.parse import quote

import click

from yurt.base.errors import InputError, YurtError
from yurt.base.text import refuse_special_files
from yurt.cli import terminal
from yurt.cli.statuses import FAILED
from yurt.net.addresses import base_url
from yurt.net.proxies import Route, route_to

_log = logging.getLogger(__name__)


class Refused(YurtError):
    """The server understood, and said no."""


def path_of(*parts: str | None) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts if part is not None)


class _Router(urllib.request.ProxyHandler):
    """Takes the place of urllib's own choice of a proxy, also after a redirect."""

    def __init__(self) -> None:
        super().__init__({})
        self.route = Route()

    def default_open(self, request: urllib.request.Request) -> None:
        self.route = route_to(request.full_url)
        if self.route.proxy:
            request.set_proxy(self.route.address, self.route.scheme)
            for name, value in self.route.headers.items():
                request.add_unredirected_header(name, value)


@dataclass(frozen=True)
class Client:
    address: str
    tls: ssl.SSLContext
    token: str | None = None

    def ask(self, method: str, path: str, body: object = None) -> Any:
        url, headers = base_url(self.address) + path, {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        data = None if body is None else json.dumps(body).encode()
        router = _Router()
        opener = urllib.request.build_opener(router, urllib.request.HTTPSHandler(context=self.tls))
        for _ in range(4):
            try:
                request = urllib.request.Request(url, data, headers, method=method)
                with opener.open(request, timeout=60) as reply:
                    _log.debug("%s %s %s: %s", method, path, router.route, reply.status)
                    return json.loads(reply.read() or "null")
            except urllib.error.HTTPError as error:
                _log.debug("%s %s %s: %s", method, path, router.route, error.code)
                if error.code != 307:
                    raise _failure(error, router.route) from None
                url = error.headers["Location"]  # From a standby; urllib follows only a GET.
            except (OSError, ValueError) as error:
                _log.debug("%s %s %s: %s", method, path, router.route, type(error).__name__)
                reason = getattr(error, "reason", error)
                server = f"{self.address} (--addr){router.route.suffix}"
                raise YurtError(f"cannot use the server at {server}: {reason}") from None
        raise YurtError("the servers do not agree on a leader; try again")


def _failure(error: urllib.error.HTTPError, route: Route) -> YurtError:
    text = error.read(2000).decode(errors="replace").strip()
    text += f" ({why})" if (why := error.headers.get("X-Yurt-Reason")) else ""
    if text == "404 page not found":
        text = "there is no such policy or event"
    if route.proxy and error.code in (403, 407, 502, 503, 504):
        text = f"{error.code}{route.suffix}: {text}"
    if error.code in (400, 422):
        return InputError(text)
    return Refused(text) if error.code < 500 else YurtError(text)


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
