"""A loaded yurt.yaml, and the choice of its jobs for a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from yurt.base.errors import InputError, suggest
from yurt.base.faults import Note, faults_at, place
from yurt.base.printing import printable
from yurt.config.names import family_among, members_by_name, named, pairs_in, variable_for
from yurt.model.jobs import Job, When
from yurt.model.scripts import most_arguments
from yurt.model.specs import WorkerSpec

if TYPE_CHECKING:
    from yurt.model.ci import CiSettings
    from yurt.model.pools import Pool

LATE_MARK = " (late)"


class LateMatrix(Struct, frozen=True):
    """A matrix whose values are read only once its needs have succeeded."""

    placeholder: Job
    keys: tuple[str, ...]
    #: Returns its jobs as the workspace is now, or why there are none. Raises InputError.
    match: Callable[[], tuple[list[Job], str]]
    globs: tuple[str, ...] = ()  # The patterns of the axes whose values are paths.
    is_matched: bool = False


class Project(Struct, frozen=True, kw_only=True, dict=True):
    """A loaded yurt.yaml."""

    name: str
    workspace: Path
    file: Path | None = None
    overrides: dict[str, str] = {}  # Vars that were given by the caller.
    vars: dict[str, str] = {}  # Every var, with the overrides applied.
    workers: dict[str, WorkerSpec] = {}
    jobs: dict[str, Job] = {}  # A late matrix has jobs here for the files that exist already.
    matrix_keys: dict[str, tuple[str, ...]] = {}  # Keyed by family.
    pools: dict[str, Pool] = {}
    ci: CiSettings | None = None
    default: tuple[str, ...] = ()
    text: str = ""  # The file's text, to be parsed again with other vars or in the queue.
    warnings: dict[str, list[Note]] = {}  # Keyed by family.
    optional_pool_inputs: dict[str, tuple[str, ...]] = {}  # Patterns that may match nothing.
    nomad_obstacles: frozenset[Note] = frozenset()  # Not faults: the local engine ignores them.
    empty_globs: dict[str, Note] = {}  # The families whose values are missing, and why.
    stand_ins: dict[str, Job] = {}  # A job for each family in `empty_globs`, with no matrix.
    late: dict[str, LateMatrix] = {}
    is_named: bool = False  # The file gives the name, which otherwise depends on the checkout.
    is_of_text_alone: bool = False  # No glob or other file had a say in it.

    @cached_property
    def members(self) -> dict[str, list[Job]]:
        """The jobs that each name stands for."""
        empty: dict[str, list[Job]] = {name: [] for name in (*self.empty_globs, *self.late)}
        return empty | members_by_name(self.jobs.values())

    @property
    def families(self) -> list[Job]:
        """One job of each family, in the file's order."""
        firsts = {job.family: self.members[job.family][0] for job in self.jobs.values()}
        firsts |= self.stand_ins | {name: matrix.placeholder for name, matrix in self.late.items()}
        return sorted(firsts.values(), key=lambda job: job.line)

    @property
    def selectors(self) -> list[str]:
        """The names that select jobs, with the slices by one key, for completion and hints."""
        slices = (
            f"{job.family}[{key}={printable(job.env[variable_for('matrix', key)])}]"
            for job in self.jobs.values()
            for key in self.matrix_keys.get(job.family, ())
        )
        return list(dict.fromkeys([*self.members, *slices]))

    def needed_by(self, job: Job) -> list[Job]:
        """All that the job needs, however indirectly. The nearest come first."""
        found: dict[str, Job] = {}
        names, seen = list(job.needs), set(job.needs)
        for name in names:  # The list grows.
            for member in self.jobs_for(name):
                found[member.name] = member
                names += (need for need in member.needs if need not in seen)
                seen.update(member.needs)
        return list(found.values())

    def outputs_before(self, job: Job) -> tuple[str, ...]:
        """The outputs of all that the job needs, however indirectly."""
        return tuple(dict.fromkeys(path for need in self.needed_by(job) for path in need.outputs))

    # Choosing jobs

    def with_services(self) -> dict[str, Job]:
        """All that has a size: each job, and then its services."""
        jobs = self.jobs.values()
        return {part.name: part for job in jobs for part in (job, *job.service_jobs().values())}

    def knows(self, name: str) -> bool:
        return name in self.members or bool(self.jobs_for(name))

    def select(self, names: Sequence[str], *, only: bool = False, defer: bool = False) -> list[Job]:
        """The named jobs and, unless `only`, all that they need, in the file's order.

        With no names, the file's default. With `defer`, a placeholder stands for the jobs of a
        late matrix that is yet to be matched.
        """
        names = asked_for = names or self.default
        if not asked_for:
            if missing := [name for name, job in self.stand_ins.items() if not _is_manual(job)]:
                notes = (self.empty_globs[family] for family in missing)
                raise self._error(notes, "; the other jobs run if you name them")
            if not (self.late or any(map(_is_manual, self.jobs.values()))):
                return list(self.jobs.values())
            names = [job.family for job in self.families if not _is_manual(job)]
        for name in names:
            if not (self.knows(name) or family_among(self.empty_globs, name)):
                shown = printable(name)
                raise InputError(f"unknown job '{shown}'; {suggest(shown, self.selectors)}")
        chosen: dict[str, Job] = {}
        seen, unvisited = set(names), list(names)
        while unvisited:
            name = unvisited.pop()
            members, placeholders = named(self.members, name), self._placeholders(name)
            matrices = (self.late[job.stands_for or ""] for job in placeholders)
            if defer and not all(matrix.is_matched for matrix in matrices):
                members = placeholders
            if not (members or placeholders):
                note = self.empty_globs[family_among(self.empty_globs, name) or name]
                raise self._error([note], "" if name in names else "; a selected job needs it")
            chosen |= {job.name: job for job in members}
            if only:
                continue
            for job in (*members, *placeholders):
                needs = job.needs
                if job.control.when is When.FAILURE and name not in asked_for:
                    # A rollback must not set off the deployment that it is there for.
                    needs = tuple(need for need in needs if not self._is_manual(need))
                unvisited += [need for need in needs if need not in seen]
                seen.update(needs)
        jobs = [chosen.pop(name) for name in self.jobs if name in chosen]
        return sorted([*jobs, *chosen.values()], key=lambda job: job.line) if chosen else jobs

    def _is_manual(self, name: str) -> bool:
        return any(map(_is_manual, self.jobs_for(name)))

    def jobs_for(self, name: str) -> list[Job]:
        """The jobs that a need stands for, or the placeholder of a late matrix."""
        return named(self.members, name) or self._placeholders(name)

    def _placeholders(self, name: str) -> list[Job]:
        """The placeholder for a late matrix or a slice of it, or nothing for any other name."""
        if name in self.jobs or not (family := family_among(self.late, name)):
            return []
        matrix, pairs = self.late[family], pairs_in(name)
        if name != family and not (pairs and pairs.keys() <= set(matrix.keys)):
            return []
        # A slice may turn out to be the name of a job, and the two must not be confused.
        shown = name if name == family else name + LATE_MARK
        return [replace(matrix.placeholder, name=shown, family=name)]

    def with_args(self, name: str, args: Sequence[str]) -> Project:
        """A copy in which the named jobs have these arguments, in place of the file's."""

        def given(job: Job) -> Job:
            return replace(job, args=tuple(args), has_other_args=job.args != tuple(args))

        late = dict(self.late)
        if family := family_among(late, name):
            matrix = late[family]

            def match() -> tuple[list[Job], str]:
                jobs, remark = matrix.match()
                meant = {job.name for job in named(members_by_name(jobs), name)}
                return [given(job) if job.name in meant else job for job in jobs], remark

            late[family] = replace(matrix, match=match)
        jobs = self.jobs | {job.name: given(job) for job in named(self.members, name)}
        return replace(self, jobs=jobs, late=late)

    def check_args(self, names: Sequence[str], args: Sequence[str]) -> None:
        """Raises InputError unless one job is named, and it would get them all."""
        if len(names) != 1:
            raise InputError("to pass arguments, name just one job")
        name = names[0]
        if not (jobs := self.jobs_for(name)):
            self.select(names)
        elif jobs[0].args is None:
            fix = f"""give {jobs[0].family} the key 'args: []', and "$@" in its script"""
            raise InputError(f"{name} takes no arguments; to pass some, {fix}")
        elif len(args) > (most := most_arguments(jobs[0].command)):
            raise InputError(
                f"the script of {name} reads only {most} of the {len(args)} arguments; "
                'write "$@" in it to get them all'
            )

    def takes_args(self, name: str) -> bool:
        jobs = self.jobs_for(name)
        return bool(jobs) and jobs[0].args is not None

    def with_matched(self, family: str, found: list[Job]) -> Project:
        """A copy in which a late matrix has these jobs. Raises InputError for an unknown need."""
        for job in found:
            if unknown := [need for need in job.needs if not self.knows(need)]:
                raise InputError(f"{job.name} needs the unknown job '{printable(unknown[0])}'")
        others = (job for job in self.jobs.values() if job.family != family)
        jobs = {job.name: job for job in sorted([*others, *found], key=lambda job: job.line)}
        late = self.late | {family: replace(self.late[family], is_matched=True)}
        return replace(self, jobs=jobs, late=late)

    # What to tell of it

    def check_whole(self) -> None:
        """Raises InputError for what fails only some runs: no values, or a bad `nomad` setting."""
        if notes := [*self.empty_globs.values(), *self.nomad_obstacles]:
            raise self._error(notes)

    def warnings_for(
        self, jobs: Iterable[Job], pools: Iterable[str] = (), *, sends_inputs: bool = False
    ) -> list[str]:
        """Lines about patterns that match nothing. Looks at the workspace.

        Raises InputError if a job that is sent only its inputs would lack one.
        """
        jobs = list(jobs)
        families = {job.family for job in jobs}
        found = [note for family in families for note in self.warnings.get(family, ())]
        found += [note for name in pools for note in self._unmatched_inputs(self.pools[name])]
        if not (self.file and (readers := [job for job in jobs if job.inputs])):
            return self._located(found)
        from yurt.config.inputs import InputChecker

        def is_sent_inputs(job: Job) -> bool:
            return sends_inputs and job.worker.transfer

        makers = [*self.jobs.values(), *(late.placeholder for late in self.late.values())]
        checker = InputChecker(self.workspace, makers)
        if errors := list(checker.check(filter(is_sent_inputs, readers))):
            raise self._error(errors)
        found += checker.check(job for job in readers if not is_sent_inputs(job))
        return self._located(found)

    def check_deployable(self, pool: Pool) -> None:
        """Raises InputError if the pool's members would lack an input."""
        if errors := self._unmatched_inputs(pool):
            raise self._error(errors)

    def _unmatched_inputs(self, pool: Pool) -> list[Note]:
        from yurt.config.keys.patterns import ADD_REQUIRED_FALSE
        from yurt.files.globs import matches

        optional = self.optional_pool_inputs.get(pool.name, ())
        problem = f"matches nothing, so {pool.name} cannot be deployed from here"
        return [
            (pool.line, f"inputs: '{pattern}' {problem}; correct it, {ADD_REQUIRED_FALSE}")
            for pattern in pool.member.inputs or ()
            if pattern not in optional and not matches(self.workspace, [pattern])
        ]

    def _error(self, notes: Iterable[Note], ending: str = "") -> InputError:
        return faults_at(self.file or "", sorted(set(notes)), ending)

    def _located(self, notes: Iterable[Note]) -> list[str]:
        return [f"{place(self.file or '', line)}: {text}" for line, text in sorted(set(notes))]


def _is_manual(job: Job) -> bool:
    return job.control.when is When.MANUAL
