"""Talks to a server: yurt's, or Sherpa's."""

import json
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any
from urllib.parse import quote

import click

from yurt.cli import terminal
from yurt.cli.main import FAILED
from yurt.errors import InputError, YurtError
from yurt.spec.addresses import base_url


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
        url, headers = base_url(self.address) + path, {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        data = None if body is None else json.dumps(body).encode()
        for _ in range(4):
            try:
                request = urllib.request.Request(url, data, headers, method=method)
                with urllib.request.urlopen(request, timeout=60, context=self.tls) as reply:
                    return json.loads(reply.read() or "null")
            except urllib.error.HTTPError as error:
                if error.code != 307:
                    raise _failure(error) from None
                url = error.headers["Location"]  # From a standby; urllib follows only a GET.
            except (OSError, ValueError) as error:
                reason = getattr(error, "reason", error)
                raise YurtError(
                    f"cannot use the server at {self.address} (--addr): {reason}"
                ) from None
        raise YurtError("the servers do not agree on a leader; try again")


def _failure(error: urllib.error.HTTPError) -> YurtError:
    text = error.read(2000).decode(errors="replace").strip()
    text += f" ({why})" if (why := error.headers.get("X-Yurt-Reason")) else ""
    if text == "404 page not found":
        text = "there is no such policy or event"
    if error.code in (400, 422):
        return InputError(text)
    return Refused(text) if error.code < 500 else YurtError(text)


def with_client(action: Callable[..., Any]) -> Callable[..., Any]:
    """Adds Sherpa's flags for reaching a server, and gives the action a Client."""

    @click.option(
        "--addr",
        envvar=["YURT_ADDR", "SHERPA_ADDR"],
        default="http://127.0.0.1:8000",
        help="Default: $YURT_ADDR, or http://127.0.0.1:8000.",
    )
    @click.option("--token", envvar="YURT_TOKEN", help="Default: $YURT_TOKEN.")
    @click.option("--client-ca-path", envvar="SHERPA_CLIENT_CA_PATH", help="Trust this authority.")
    @click.option(
        "--client-cert-path", envvar="SHERPA_CLIENT_CERT_PATH", help="Show this certificate."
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
        try:
            tls = ssl.create_default_context(cafile=client_ca_path)
            if client_cert_path:
                tls.load_cert_chain(client_cert_path, client_cert_key_path)
        except OSError as error:
            raise InputError(f"cannot use the certificates: {error.strerror}") from None
        try:
            return action(Client(addr, tls, token), **flags)
        except Refused as refusal:
            terminal.notice(str(refusal))
            return FAILED

    return run
