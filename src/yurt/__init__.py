"""A job runner that gives every job a worker of its own size.

The names in `__all__` are the Python API. Of the modules, only `joblib` and `buildbot` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yurt.api import run
    from yurt.base.errors import InputError, YurtError
    from yurt.config.load import load
    from yurt.config.project import Project
    from yurt.executor import Executor
    from yurt.model.results import AttemptResult, JobResult, RunResult
    from yurt.model.states import Outcome, Status
    from yurt.policy.jobs.decision import Settings
    from yurt.policy.jobs.retry import Failure, Modifier
    from yurt.runs.program.client import JobFailed

__all__ = [
    "AttemptResult",
    "Executor",
    "Failure",
    "InputError",
    "JobFailed",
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

# Imported on first use, so that the command line does not pay for what it does not need.
_HOMES = {
    "api": ("run",),
    "base.errors": ("InputError", "YurtError"),
    "config.load": ("load",),
    "config.project": ("Project",),
    "executor": ("Executor",),
    "model.results": ("AttemptResult", "JobResult", "RunResult"),
    "model.states": ("Outcome", "Status"),
    "policy.jobs.decision": ("Settings",),
    "policy.jobs.retry": ("Failure", "Modifier"),
    "runs.program.client": ("JobFailed",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"yurt.{home}"), name)
    raise AttributeError(f"module 'yurt' has no attribute '{name}'")
