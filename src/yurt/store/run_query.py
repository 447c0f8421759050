"""Which runs a command may mean, when it is given no id."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from yurt.store.jobs import BY_MATRIX, BY_NAME


class RunQuery(Struct, frozen=True, kw_only=True):
    file: Path | None = None  # By default, any file.
    execs: bool = True  # Whether runs with no file count.
    with_logs: bool = False
    job: str | None = None  # A job or a matrix that the run must have.
    unfinished: bool = False
    nested: bool = False  # Whether a run counts that a job of this workspace started.
    within: int | None = None  # The run that the caller is a job of, whose nested runs count.

    def as_sql(self, workspaces: Sequence[Path]) -> tuple[str, tuple[object, ...]]:
        """A condition on the table `runs`, and its values."""
        clauses = [f"(file = coalesce(?, file){' OR file IS NULL' if self.execs else ''})"]
        values: list[object] = [self.file and str(self.file)]
        if self.job is not None:
            has_job = "EXISTS (SELECT 1 FROM jobs WHERE run = runs.id AND"
            clauses.append(f"({has_job} {BY_NAME}) OR {has_job} {BY_MATRIX}))")
            values += [self.job, self.job]
        if self.with_logs:
            clauses.append("kind IN ('run', 'submit')")
        if self.unfinished:
            clauses.append("ended IS NULL")
        if not self.nested:
            clauses.append(
                "NOT EXISTS (SELECT 1 FROM runs AS outer_run WHERE outer_run.id = runs.parent"
                f" AND outer_run.id IS NOT ? AND workspace IN ({', '.join('?' * len(workspaces))}))"
            )
            values += [self.within, *map(str, workspaces)]
        return " AND ".join(clauses), tuple(values)
