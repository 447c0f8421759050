"""Short names for values."""

# hashlib gives this same function, but first loads OpenSSL, which slows every start.
from _blake2 import blake2b


def short_digest(data: bytes, size: int) -> str:
    """`size` bytes, in hexadecimal."""
    return blake2b(data, digest_size=size).hexdigest()
