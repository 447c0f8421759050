"""Which runs a command may mean, when it is given no id."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct


class Wanted(Struct, frozen=True, kw_only=True):
    file: Path | None = None  # None is any file.
    execs: bool = True
    job: str | None = None  # It must have this job, or a matrix of this name.
    unfinished: bool = False
    nested: bool = False  # Whether one counts that a job of this workspace started.
    within: int | None = None  # The asker is a job of this run, so what its jobs started counts.

    def as_sql(self, workspaces: Sequence[Path]) -> tuple[str, tuple[object, ...]]:
        """A condition on the table `runs`, and its values."""
        clauses = [f"(file = coalesce(?, file){' OR file IS NULL' if self.execs else ''})"]
        values: list[object] = [self.file and str(self.file)]
        if self.job is not None:
            # Every name in the family sorts between these two.
            clauses.append(
                "(EXISTS (SELECT 1 FROM jobs WHERE run = runs.id AND name = ?) OR"
                " EXISTS (SELECT 1 FROM jobs WHERE run = runs.id AND name > ? AND name < ?))"
            )
            values += [self.job, f"{self.job}[", f"{self.job}\\"]
        if self.unfinished:
            clauses.append("ended IS NULL")
        if not self.nested:
            clauses.append(
                "NOT EXISTS (SELECT 1 FROM runs AS outer_run WHERE outer_run.id = runs.parent"
                f" AND outer_run.id IS NOT ? AND workspace IN ({', '.join('?' * len(workspaces))}))"
            )
            values += [self.within, *map(str, workspaces)]
        return " AND ".join(clauses), tuple(values)
