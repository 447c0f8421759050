"""The parts of a key that come from the machine and the caller, and not from the project."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from yurt.files.git.command import GitError, run_git, top_of_repository
from yurt.model.environment import for_cached_job, settings_in
from yurt.model.jobs import Job
from yurt.runs.cache.trees import Tree, of_value


class Surroundings:
    def __init__(self, workspace: Path, cluster: str | None) -> None:
        """`cluster` names the cluster that runs the jobs, if they do not run on this machine."""
        self._workspace, self._cluster = workspace, cluster
        self.checkout = top_of_repository(workspace) or workspace
        self._inherited = for_cached_job(os.environ)

    def runs_here(self, job: Job) -> bool:
        """Whether the job sees this machine's programs."""
        return not (self._cluster or job.worker.image)

    def inherited_by(self, job: Job) -> dict[str, str]:
        passed = {name: os.environ[name] for name in job.worker.pass_env if name in os.environ}
        return self._inherited | passed if self.runs_here(job) else passed

    def parts_for(self, job: Job) -> Mapping[str, Tree]:
        if self.runs_here(job):
            return self._of_this_machine
        return {"the platform": of_value(self._cluster or os.uname().machine)}

    def commit(self) -> Tree:
        with suppress(GitError):
            name = run_git(self._workspace, "describe", "--always", "--tags", "--abbrev=40")
            return of_value(name)
        return of_value(None)

    @cached_property
    def _of_this_machine(self) -> dict[str, Tree]:
        system = dict[str, str]()
        with suppress(OSError):
            system = platform.freedesktop_os_release()
        facts = os.uname().machine, system.get("ID"), system.get("VERSION_ID"), platform.libc_ver()
        settings = {
            f"your {name}": self._folders(value) if name.endswith("PATH") else value
            for name, value in settings_in(self._inherited).items()
        }
        return {
            name: of_value(value) for name, value in (settings | {"the platform": facts}).items()
        }

    def _folders(self, search_path: str) -> list[str]:
        """The same for two checkouts, users or shells that search the same places."""
        found, home = [], os.path.realpath(Path.home())
        checkouts = self.checkout, self.checkout.resolve()
        for folder in map(Path, search_path.split(":")):
            # A folder in the checkout may be one that a job has yet to make.
            if top := next(filter(folder.is_relative_to, checkouts), None):
                found.append(f"checkout/{folder.relative_to(top)}")
            elif not folder.is_absolute():
                found.append(str(folder))
            elif os.path.isdir(folder):
                real = folder.resolve()
                found.append(
                    f"~/{real.relative_to(home)}" if real.is_relative_to(home) else str(real)
                )
        return list(dict.fromkeys(found))
