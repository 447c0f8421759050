"""A project's rosters, wherever the engine keeps them."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from yurt.base.errors import YurtError
from yurt.engines.members import Members
from yurt.model.specs import Pool
from yurt.policy.pools.roster import FORMAT, Roster
from yurt.pools.migrations import migrated


class _Header(msgspec.Struct):
    format: int = 0


def decode(blob: bytes, defined: Pool | None = None) -> Roster:
    """One of an earlier format is migrated, and is stored so when the pool is next reconciled."""
    try:
        its_format = msgspec.json.decode(blob, type=_Header).format
        if its_format > FORMAT:
            raise YurtError("the pool's stored state is from a newer yurt; upgrade this one")
        if its_format < FORMAT:
            return migrated(msgspec.json.decode(blob), its_format, defined)
        return msgspec.json.decode(blob, type=Roster)
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
        raise YurtError(f"the pool's stored state is damaged: {error!r}") from None


def key_of(project: str, pool: str) -> str:
    return f"{pool}-{hashlib.blake2b(project.encode(), digest_size=6).hexdigest()}"


async def names_in(members: Members, project: str) -> list[str]:
    suffix = key_of(project, "")
    return sorted(key.removesuffix(suffix) for key in await members.keys() if key.endswith(suffix))


async def all_rosters(members: Members) -> AsyncIterator[Roster]:
    """Of every project. One that cannot be read is its own pool's trouble."""
    for key in await members.keys():
        if blob := (await members.load(key))[0]:
            with suppress(YurtError):
                yield decode(blob)
