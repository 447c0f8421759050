"""Servers' addresses and logins, as people give them."""

import base64


def base_url(address: str, scheme: str = "http") -> str:
    """The address with a scheme, ready for a path to be added."""
    return (address if "://" in address else f"{scheme}://{address}").rstrip("/")


def basic_auth(login: str) -> str:
    """The value of an Authorization header for USER:PASSWORD."""
    return "Basic " + base64.b64encode(login.encode()).decode()
