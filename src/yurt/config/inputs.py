"""Finds `inputs` that match nothing."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from yurt.base.faults import Note
from yurt.base.printing import printable
from yurt.config.keys.patterns import ADD_REQUIRED_FALSE
from yurt.files.globs import WILDCARD, Globber, alternatives
from yurt.model.jobs import Job


class InputChecker:
    def __init__(self, workspace: Path, all_jobs: Collection[Job]) -> None:
        self._globber = Globber(workspace)
        self._all_jobs = all_jobs

    def check(self, jobs: Iterable[Job]) -> Iterator[Note]:
        """At most one note for each pattern in the file, however large its matrix."""
        is_found: dict[str, bool] = {}
        reported: set[tuple[str, int]] = set()
        errors = self._globber.errors
        for job in jobs:
            for index, pattern in enumerate(job.inputs or ()):
                if (job.family, index) in reported or pattern in job.optional:
                    continue
                if self._may_be_made(job, pattern):
                    continue
                if pattern not in is_found:
                    is_found[pattern] = bool(self._globber.match(pattern))
                while errors:
                    path, reason = errors.popitem()
                    problem = f"cannot read {printable(path)}: {reason}"
                    yield job.line, f"inputs: {problem}; allow that, {ADD_REQUIRED_FALSE}"
                if not is_found[pattern]:
                    reported.add((job.family, index))
                    problem = f"no file matches {printable(pattern)}; {self._fix(job, pattern)}"
                    yield job.line, f"inputs of {job.name}: {problem}"

    def _fix(self, job: Job, pattern: str) -> str:
        if job.dir and self._globber.match(inside := f"{job.dir}/{pattern}"):
            return f"inputs are relative to the workspace, so write {printable(inside)}"
        return f"correct it, {ADD_REQUIRED_FALSE}"

    def _may_be_made(self, job: Job, pattern: str) -> bool:
        """Whether a job may make the input. Comparing only top folders errs towards silence."""
        if pattern in job.outputs:
            return True
        if not job.needs:
            return False
        made = self._made_by_needed_jobs
        return made is None or any(
            top in made or WILDCARD.search(top) for top in _first_parts([pattern])
        )

    @cached_property
    def _made_by_needed_jobs(self) -> set[str] | None:
        """The first parts of the paths that needed jobs make, or None if those may be anything."""
        names = {need for job in self._all_jobs for need in job.needs}
        needed = [job for job in self._all_jobs if job.name in names or job.family in names]
        made = _first_parts(output for job in needed for output in job.outputs or ("*",))
        return None if any(map(WILDCARD.search, made)) else made


def _first_parts(patterns: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for pattern in patterns for path in alternatives(pattern)}
