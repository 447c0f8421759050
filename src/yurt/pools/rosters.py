"""A project's rosters, wherever the engine keeps them."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from yurt.engines.members import Members
from yurt.policy.roster import Roster

decode = msgspec.json.Decoder(Roster).decode


def key_of(project: str, pool: str) -> str:
    return f"{pool}-{hashlib.blake2b(project.encode(), digest_size=6).hexdigest()}"


async def names_in(members: Members, project: str) -> list[str]:
    suffix = key_of(project, "")
    return sorted(key.removesuffix(suffix) for key in await members.keys() if key.endswith(suffix))


async def all_rosters(members: Members) -> AsyncIterator[Roster]:
    """Of every project. One that is damaged is its own pool's trouble."""
    for key in await members.keys():
        if blob := (await members.load(key))[0]:
            with suppress(msgspec.DecodeError):
                yield decode(blob)
