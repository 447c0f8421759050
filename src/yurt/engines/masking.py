"""Keeps secrets out of logs, and so out of all that is made from them."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache

from yurt.model.secret_values import SHORTEST_SECRET, passwords_in
from yurt.model.specs import WorkerSpec


class Masker:
    """Replaces each byte of a secret by a star, in a stream that arrives in pieces.

    Lengths are kept, because a log's size is also the offset from which to fetch the rest.
    """

    def __init__(self, secrets: frozenset[bytes]) -> None:
        self._secrets, self._pattern = secrets, _pattern_of(secrets)
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """What can be written now. An end that may be the start of a secret is held back."""
        data = self._held + data
        cut = min(_start_of_partial(secret, data) for secret in self._secrets)
        for match in self._pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        self._held = data[cut:]
        return self.mask(data[:cut])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self.mask(held)

    def mask(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda match: b"*" * len(match[0]), data)


def secrets_of(*specs: WorkerSpec) -> set[str]:
    found: set[str] = set()
    for spec in specs:
        passed = [os.environ.get(name, "") for name in spec.pass_env]
        found.update(passed, spec.masked, *map(passwords_in, (*passed, *spec.env.values())))
    return found - {""}


def masker_for(spec: WorkerSpec) -> Masker | None:
    return masker_of(secrets_of(spec)) if spec.pass_env or spec.masked or spec.env else None


def masker_of(secrets: Iterable[str]) -> Masker | None:
    lines = _lines_of(frozenset(secrets))
    return Masker(lines) if lines else None


@lru_cache(maxsize=8)  # The jobs of a run have the same secrets.
def _lines_of(secrets: frozenset[str]) -> frozenset[bytes]:
    """Each line of a value is a secret by itself, since tools indent and prefix lines."""
    lines = (line.strip() for value in secrets for line in os.fsencode(value).splitlines())
    return frozenset(line for line in lines if len(line) >= SHORTEST_SECRET)


@lru_cache(maxsize=8)
def _pattern_of(secrets: frozenset[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))


def _start_of_partial(secret: bytes, data: bytes) -> int:
    start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[:1], start + 1)
    return len(data) if start < 0 else start
