"""Servers' addresses as people give them."""


def base_url(address: str, scheme: str = "http") -> str:
    """With a scheme, and ready for a path to be added."""
    return (address if "://" in address else f"{scheme}://{address}").rstrip("/")
