"""The part of a key that stands for the jobs which a job needs."""

import os
from collections.abc import Callable, Iterable
from functools import cache
from glob import escape
from typing import NamedTuple

from yurt.config.project import Project
from yurt.files.globs import Globber, is_outside, is_within, outside_of
from yurt.files.manifest import Manifest, states_of, walk
from yurt.model.jobs import Job
from yurt.runs.cache import trees
from yurt.runs.cache.inputs import Workspace
from yurt.runs.cache.outputs import JobOutputs
from yurt.runs.cache.trees import Tree

_NOUN = "the needed output"
_NONE = frozenset[str]()


class Needed(NamedTuple):
    tree: Tree
    linked: frozenset[str] = _NONE  # Patterns for the workspace's files that its links lead to.


class Needs:
    """Reads each job's outputs once, for all that need it. The methods raise OSError."""

    def __init__(
        self,
        project: Project,
        workspace: Workspace,
        outputs: JobOutputs,
        key_of: Callable[[Job], Tree],
        reading: Callable[[Iterable[str]], None],
    ) -> None:
        """`key_of` gives a job's key less its needs. `reading` hears what patterns are read."""
        self.known: dict[str, Manifest] = {}  # The outputs of jobs that need not be read again.
        self._project, self._workspace, self._outputs = project, workspace, outputs
        self._key_of, self._reading = key_of, reading
        self._through: dict[tuple[str, frozenset[str]], Needed] = {}
        self._results: dict[object, Needed] = {}
        self._values = cache(self._values_of)

    def of(self, job: Job) -> Needed:
        handed_out = self._handed_out(job)
        unvisited = list(job.needs)
        while unvisited:  # A chain may be far longer than Python's stack is deep.
            if (unvisited[-1], handed_out) in self._through:
                unvisited.pop()
                continue
            members = [job for job in self._project.jobs_for(unvisited[-1]) if not job.stands_for]
            needs = dict.fromkeys(need for member in members for need in member.needs)
            if missing := [need for need in needs if (need, handed_out) not in self._through]:
                unvisited += missing
                continue
            name = unvisited.pop()
            self._through[name, handed_out] = self._of_name(name, members, needs, handed_out)
        return _joined({need: self._through[need, handed_out] for need in job.needs})

    def _of_name(
        self, name: str, members: list[Job], needs: Iterable[str], handed_out: frozenset[str]
    ) -> Needed:
        parts = {job.name: self._result(job, handed_out) for job in members if job.command}
        parts |= {f"needs {need}": self._through[need, handed_out] for need in needs}
        if name not in self._project.jobs and (stale := self._stale_outputs(members)):
            parts[f"what lies beside the outputs of {name}"] = Needed(trees.of_value(stale))
        return _joined(parts)

    def _result(self, job: Job, handed_out: frozenset[str]) -> Needed:
        is_shared = self._outputs.declared.shared_by_matrix(job)
        key = (job.family, job.outputs) if is_shared else job.name, handed_out
        if key not in self._results:
            made = self._made(job, handed_out) if job.outputs else Needed(self._key_of(job))
            self._results[key] = made
        return self._results[key]

    def _made(self, job: Job, handed_out: frozenset[str]) -> Needed:
        root, linked = self._workspace.root, set[str]()
        self._reading(job.outputs)
        if (known := self.known.get(job.name)) is not None:
            files = {path: known[path] for path in outside_of(known, handed_out)}
        else:
            found = states_of(root, outside_of(self._outputs.paths_made_by(job), handed_out))
            files = self._workspace.scanner.hashed(found)
        for link in [path for path, state in files.items() if state.link]:
            target = os.path.relpath(os.path.realpath(root / link), os.path.realpath(root))
            if is_outside(target):
                behind = walk(root, [link], follow_links=True, strict=True)
                files |= self._workspace.scanner.hashed(behind)
            elif not is_within(target, self._outputs.declared.all):
                linked.add(escape(target))
        return Needed(trees.of_files(files, _NOUN, self._workspace.umask), frozenset(linked))

    def _stale_outputs(self, members: list[Job]) -> list[str]:
        """The outputs of matrix jobs that are gone. A job that globs their folder reads them."""
        declared, globber = self._outputs.declared, Globber(self._workspace.root)
        found = set[str]().union(*map(globber.match, declared.for_any_value(members)))
        return sorted(path for path in found if path not in declared.all)

    def _handed_out(self, job: Job) -> frozenset[str]:
        """The files that a matrix has one job for, if this job lists its own as an input."""
        for variable, value in job.env.items():
            if variable.startswith("MATRIX_") and value in (job.inputs or ()):
                return self._values(job.family, variable)
        return _NONE

    def _values_of(self, family: str, variable: str) -> frozenset[str]:
        return frozenset(member.env[variable] for member in self._project.members[family])


def _joined(parts: dict[str, Needed]) -> Needed:
    linked = _NONE.union(*(part.linked for part in parts.values()))
    return Needed(trees.of_parts({name: part.tree for name, part in parts.items()}), linked)
