"""The proxy variables, read as Go reads them, so that yurt goes the same way as `nomad` does."""

import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from yurt.base.errors import YurtError
from yurt.net.addresses import base_url, basic_auth

_PORTS = {"http": 80, "https": 443}

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Route(Struct, frozen=True):
    """How a server is reached. As text it holds no password."""

    proxy: str | None = None  # A URL, with any credentials.
    variable: str = ""
    scheme: str = ""
    address: str = ""  # The proxy's HOST:PORT.

    def __str__(self) -> str:
        return f"through the proxy {self.address} ({self.variable})" if self.proxy else "directly"

    @property
    def suffix(self) -> str:
        """The route for an error message, which mentions only a proxy."""
        return f" {self}" if self.proxy else ""

    @property
    def headers(self) -> dict[str, str]:
        """The headers for the proxy itself."""
        if (parts := urlsplit(self.proxy or "")).username is None:
            return {}
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return {"Proxy-Authorization": basic_auth(login)}


def route_to(url: str, env: Mapping[str, str] = os.environ) -> Route:
    """Raise YurtError if a proxy applies and cannot be used."""
    try:
        target = urlsplit(url)
        host, port = _ascii(target.hostname or ""), target.port or _PORTS[target.scheme]
    except (ValueError, KeyError):  # A unix socket, or a bad address, which the client reports.
        return Route()
    variable, value = _lookup(env, f"{target.scheme}_proxy")
    address = _as_address(host)
    if not value or host == "localhost" or (address and address.is_loopback):
        return Route()
    entries = _lookup(env, "no_proxy")[1].lower().split(",")
    if any(_covers(entry.strip(), host, address, port) for entry in entries):
        return Route()
    fix = f"correct it, or add {host} to NO_PROXY"
    if variable == "HTTP_PROXY" and env.get("REQUEST_METHOD"):
        raise YurtError("HTTP_PROXY is not used under CGI, where a request can set it; unset it")
    with suppress(ValueError):
        proxy = urlsplit(base_url(value))
        if proxy.scheme in _PORTS and proxy.hostname:
            name = f"[{proxy.hostname}]" if ":" in proxy.hostname else proxy.hostname
            where = f"{name}:{proxy.port or _PORTS[proxy.scheme]}"
            return Route(f"{proxy.scheme}://{proxy.netloc}", variable, proxy.scheme, where)
    raise YurtError(f"{variable} is not an http:// or https:// proxy; {fix}")


def _lookup(env: Mapping[str, str], name: str) -> tuple[str, str]:
    return next(((key, env[key]) for key in (name.upper(), name) if env.get(key)), ("", ""))


def _covers(entry: str, host: str, address: _Address | None, port: int) -> bool:
    """Whether an entry of NO_PROXY stands for that server. A malformed one stands for none."""
    if entry == "*":
        return True
    if "/" in entry:
        with suppress(ValueError):
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        return False
    if with_port := re.fullmatch(r"(?:\[(.*)\]|([^:]*)):([^:]*)", entry):
        entry = with_port[1] or with_port[2] or ""
        if with_port[3] not in ("", str(port)):
            return False
    if address:
        return address == _as_address(entry)
    domain = _ascii(re.sub(r"^\*?\.", "", entry))
    is_for_subdomains = entry.startswith((".", "*."))
    return bool(domain) and (
        host.endswith(f".{domain}") or (host == domain and not is_for_subdomains)
    )


def _as_address(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _ascii(name: str) -> str:
    with suppress(UnicodeError):
        return name if name.isascii() else name.encode("idna").decode()
    return name
