"""What each engine can do.

It is a table below the engines, since it is also asked of a stored run, and of flags before any
engine has been imported.
"""

from msgspec import Struct


class Capabilities(Struct, frozen=True, kw_only=True):
    has_scheduler: bool  # It queues workers itself, so yurt reserves nothing in the ledger.
    is_single_node: bool  # All workers share one machine's memory, cores and ports.
    jobs_outlive_yurt: bool  # A dead run's jobs may still be running.
    has_nomad_api: bool = False  # The server can also scale and index other people's Nomad jobs.


CAPABILITIES = {
    "local": Capabilities(has_scheduler=False, is_single_node=True, jobs_outlive_yurt=False),
    "nomad": Capabilities(
        has_scheduler=True, is_single_node=False, jobs_outlive_yurt=True, has_nomad_api=True
    ),
}
_UNKNOWN = Capabilities(has_scheduler=True, is_single_node=False, jobs_outlive_yurt=True)


def capabilities_of(engine: str) -> Capabilities:
    """A stored run may name an engine that this version lacks. Its jobs may be anywhere."""
    return CAPABILITIES.get(engine, _UNKNOWN)
