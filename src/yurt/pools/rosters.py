"""A project's rosters, wherever the engine keeps them, and in whichever format.

Rosters are in files and in Nomad variables, so the store's own format number does not cover them.
"""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec

from yurt.base.errors import YurtError
from yurt.config.names import variable_for
from yurt.engines.pool_storage import RosterStore
from yurt.model.pools import Pool
from yurt.model.reasons.members import PoolWhy
from yurt.policy.pools.roster import FORMAT, Roster

Document = dict[str, Any]

# SHA-256 of the script that permanent Jenkins agents had in their command, up to release 0.1.0.
_AGENT_SCRIPT = "69752a18100f31b0f687192e2f67ac8bcde50d376f4880f71ebe3d8c4a24d0d9"


class _Header(msgspec.Struct):
    format: int = 0


def decode(blob: bytes, defined: Pool | None = None) -> Roster:
    """Decode a roster of any format. The next pass over the pool stores it in the present one."""
    try:
        its_format = msgspec.json.decode(blob, type=_Header).format
        if its_format > FORMAT:
            raise YurtError("the pool's stored state is from a newer yurt; upgrade this one")
        if its_format < FORMAT:
            return _migrated(msgspec.json.decode(blob), its_format, defined)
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


def _to_format_1(stored: Document, defined: Pool | None) -> None:
    """Convert the rosters without a number, which went with the store's formats 1 to 3."""
    pool = stored["pool"]
    stored["id_prefix"] = stored.pop("token")
    has_hold = pool.pop("waits_for_node", False) or pool.get("per_node")
    pool["hold"] = pool.get("hold", 600.0) if has_hold else 0.0
    if "vars" in stored:
        stored["vars"] = {variable_for("vars", name): text for name, text in stored["vars"].items()}
    else:
        # Formats 1 and 2 did not record which vars were given, or which members had run.
        stored["vars"] = pool["member"].get("env", {})
        for slot in stored.get("slots", ()):
            slot.setdefault("has_data", slot.get("launched", False))
    for member in (pool["member"], *stored.get("retired", {}).values()):
        script = member["command"][-1].encode()
        if member.get("jenkins_label") and hashlib.sha256(script).hexdigest() == _AGENT_SCRIPT:
            member["command"] = []
        # A `shell` now gets -e, and a list does not. Only the file tells which of the two it was.
        elif defined and _without_errexit(defined.member.command) == member["command"]:
            member["command"] = list(defined.member.command)


def _without_errexit(command: tuple[str, ...]) -> list[str]:
    return [*(word for word in command[:-2] if word not in ("-e", "+e")), *command[-2:]]


def _to_format_2(stored: Document, defined: Pool | None) -> None:
    """Give a kind to each reason, of which only the words were stored."""
    keys = ("fault", "failure", "earlier_failure", "last_failure", "stopped_for", "last_restart")
    for slot in stored.get("slots", ()):
        slot |= {key: {"kind": PoolWhy.UNKNOWN, "text": slot[key]} for key in keys if slot.get(key)}


def _to_format_3(stored: Document, defined: Pool | None) -> None:
    """Count the latest revision as working if a member has been ready with it.

    There is nothing to go back to, so that the upgrade itself replaces no member.
    """
    retired = stored.get("retired", {})
    proven = (slot for slot in stored.get("slots", ()) if slot.get("proven"))
    if any(slot["revision"] not in retired for slot in proven):
        stored["trial"] = None


# A step that has been released is never edited.
STEPS = (_to_format_1, _to_format_2, _to_format_3)


def _migrated(stored: Document, its_format: int, defined: Pool | None) -> Roster:
    """`defined` is the pool as the file has it now, if that is known."""
    for step in STEPS[its_format:]:
        step(stored, defined)
    roster = msgspec.convert(stored | {"format": FORMAT}, Roster)
    # A revision is named by its digest. Under its old name, every member would look outdated.
    for slot in roster.slots:
        if slot.revision:
            slot.revision = roster.spec_of(slot).revision()
    roster.retired = {spec.revision(): spec for spec in roster.retired.values()}
    return roster
