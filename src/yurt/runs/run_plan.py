"""The jobs of a run, and which of them a resumed one need not do again."""

from collections.abc import Iterator

from msgspec import Struct

from yurt.config.project import Project
from yurt.model.jobs import Job

MOST_EXPLAINED = 10


class RunPlan(Struct):
    project: Project  # Each late matrix whose needs stand is matched in it.
    jobs: list[Job]
    done: set[str] = set()
    repeated: dict[str, str] = {}  # The successes that no longer stand, each with the reason.
    dependents: set[str] = set()  # The successes that run again only because a need does.
    #: The jobs that went on while yurt was down, but whose inputs have changed, with the reason.
    outdated: dict[str, str] = {}

    def reason_to_repeat(self, name: str) -> str | None:
        if name in self.dependents:
            return "a job that it needs runs again"
        return self.repeated.get(name) or self.outdated.get(name)

    def explanations(self) -> Iterator[str]:
        causes = [*self.repeated.items(), *self.outdated.items()]
        for name, reason in causes[:MOST_EXPLAINED]:
            yield f"{name} runs again, with the jobs that need it: {reason}"
        if len(causes) > MOST_EXPLAINED:
            yield f"and so do {len(causes) - MOST_EXPLAINED} more; --dry-run gives each reason"
