"""The flags by which a command reaches a server: yurt's, or Sherpa's."""

import os
import ssl
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from yurt.base.errors import InputError
from yurt.base.text import refuse_special_files
from yurt.cli import terminal
from yurt.cli.exiting import FAILED
from yurt.scaling.groups.sherpa_client import Refused, SherpaClient


def token_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def read(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
        # Read here, since click takes an empty variable for one that is not set.
        token = os.environ.get("YURT_TOKEN") if given is None else given
        if token is not None and not token.strip():
            source = "$YURT_TOKEN" if given is None else "--token"
            raise InputError(f"{source} is empty; give a secret, or leave it out")
        return token

    return click.option("--token", callback=read, help=help)


def sherpa_option(name: str, kind: Any = str, help: str | None = None) -> Callable[[Any], Any]:
    """One of Sherpa's flags, with its variable. A switch may stand alone, or be given =false."""
    settings: dict[str, Any] = {"help": help, "hidden": help is None, "default": None}
    if kind is bool:
        settings |= {"is_flag": False, "flag_value": "true", "metavar": "[=BOOL]"}
    variable = "SHERPA_" + name.upper().replace("-", "_")
    return click.option(f"--{name}", type=kind, envvar=variable, **settings)


def with_client(action: Callable[..., Any]) -> Callable[..., Any]:
    """Add Sherpa's flags for reaching a server, and give the action a client."""

    @click.option(
        "--addr",
        envvar=["YURT_ADDR", "SHERPA_ADDR"],
        default="http://127.0.0.1:8000",
        help="Default: $YURT_ADDR, or http://127.0.0.1:8000.",
    )
    @token_option("Default: $YURT_TOKEN.")
    @sherpa_option("client-ca-path", str, "Trust this certificate authority.")
    @sherpa_option("client-cert-path", str, "Present this client certificate.")
    @sherpa_option("client-cert-key-path", str, "The certificate's key.")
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
            return action(SherpaClient(addr, tls, token), **flags)
        except Refused as refusal:
            terminal.notice(str(refusal))
            return FAILED

    return run
