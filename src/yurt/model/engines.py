"""The table of engines. Stored runs and flags consult it before any engine has been imported."""

from typing import NamedTuple

LOCAL, NOMAD = "local", "nomad"


class EngineRow(NamedTuple):
    class_path: str  # MODULE:CLASS
    is_remote: bool = False  # Its jobs queue for other machines, and outlive yurt there.


ENGINES = {
    LOCAL: EngineRow("yurt.engines.local.engine:LocalEngine"),
    NOMAD: EngineRow("yurt.engines.nomad.engine:NomadEngine", is_remote=True),
}


def is_remote(engine: str) -> bool:
    """A stored run may name an engine that this version lacks, whose jobs may be anywhere."""
    return engine not in ENGINES or ENGINES[engine].is_remote
