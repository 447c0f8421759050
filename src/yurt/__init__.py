"""A job runner that gives every job a worker of its own size.

The names in `__all__` are the whole Python API. Every module below this one is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yurt.api import run
    from yurt.base.errors import InputError, YurtError
    from yurt.config.load import load
    from yurt.config.project import Project
    from yurt.model.results import AttemptResult, JobResult, RunResult
    from yurt.model.states import Outcome, Status
    from yurt.policy.jobs.retry import Failure, Modifier, Settings

__all__ = [
    "AttemptResult",
    "Failure",
    "InputError",
    "JobResult",
    "Modifier",
    "Outcome",
    "Project",
    "RunResult",
    "Settings",
    "Status",
    "YurtError",
    "load",
    "run",
]

# Searched on first use, so that the command line does not pay for what it does not need.
_HOMES = ("base.errors", "model.states", "config.load", "policy.jobs.retry", "model.results", "api")


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        if found := getattr(import_module(f"yurt.{home}"), name, None):
            return found
    raise AttributeError(f"module 'yurt' has no attribute '{name}'")
