"""A project's rosters, wherever the engine keeps them."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from yurt.base.errors import YurtError
from yurt.engines.pool_storage import RosterStore
from yurt.model.specs import Pool
from yurt.policy.pools.roster import FORMAT, Roster
from yurt.pools.migrations import migrated


class _Header(msgspec.Struct):
    format: int = 0


def decode(blob: bytes, defined: Pool | None = None) -> Roster:
    """Decode a roster of any format. The next pass over the pool stores it in the present one."""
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


async def names_in(store: RosterStore, project: str) -> list[str]:
    suffix = key_of(project, "")
    return sorted(key.removesuffix(suffix) for key in await store.keys() if key.endswith(suffix))


async def all_rosters(store: RosterStore) -> AsyncIterator[Roster]:
    """The rosters of every project, less those that cannot be read."""
    for key in await store.keys():
        if blob := (await store.load(key))[0]:
            with suppress(YurtError):
                yield decode(blob)
