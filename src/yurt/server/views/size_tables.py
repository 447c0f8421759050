"""A project's sizes as `yurt sizes` gives them, with those that most need a change first."""

from enum import StrEnum

from msgspec import Struct

from yurt.base.errors import InputError
from yurt.config.load import load
from yurt.sizing.advice import Advice, advise, advise_unlisted
from yurt.store.store import Store

CLOSE_ENOUGH = 0.8  # Advice above this share of the declared size would save too little.


class Fit(StrEnum):
    """How a declared size suits its job, in the order of the table."""

    TOO_SMALL = "too small"
    TIGHT = "tight"
    TOO_LARGE = "too large"
    FITS = "fits"
    AUTO = "auto"
    UNKNOWN = "no data"

    @property
    def needs_change(self) -> bool:
        return self in (Fit.TOO_SMALL, Fit.TIGHT, Fit.TOO_LARGE)


class SizeTable(Struct, kw_only=True):
    project: str
    file: str | None
    problem: str | None  # Why the file was not read.
    jobs: list[Advice]
    by_name: dict[str, Advice]
    to_change: int
    saved_gib_hours: float


def fit_of(advice: Advice) -> Fit:
    declared, advised = advice.declared_bytes, advice.advised_bytes
    if not declared:
        return Fit.AUTO
    if not advised:
        return Fit.UNKNOWN
    if advised > declared:
        has_failed = advice.too_small_bytes or (advice.used_bytes or 0) > declared
        return Fit.TOO_SMALL if has_failed else Fit.TIGHT
    return Fit.TOO_LARGE if advised < CLOSE_ENOUGH * declared else Fit.FITS


def size_table(store: Store, project: str, file: str | None) -> SizeTable:
    learned, jobs, problem = store.learned(project), None, None
    try:
        if file and (loaded := load(file)).name == project:
            jobs = advise(loaded, learned)
        elif file:
            problem = f"{file} now belongs to another project"
    except InputError as error:
        problem = str(error)
    return table_of(project, file, problem, advise_unlisted(learned) if jobs is None else jobs)


def table_of(project: str, file: str | None, problem: str | None, jobs: list[Advice]) -> SizeTable:
    ranks = {fit: rank for rank, fit in enumerate(Fit)}

    def urgency(job: Advice) -> tuple[int, float, int]:
        change = abs((job.advised_bytes or 0) - (job.declared_bytes or 0))
        return ranks[fit_of(job)], -job.saved_gib_hours, -change

    return SizeTable(
        project=project,
        file=file,
        problem=problem,
        jobs=sorted(jobs, key=urgency),
        by_name={job.name: job for job in jobs},
        to_change=sum(fit_of(job).needs_change for job in jobs),
        saved_gib_hours=sum(job.saved_gib_hours for job in jobs),
    )
