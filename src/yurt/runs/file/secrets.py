"""The values that a run masks in all of its logs, whichever job they are meant for."""

from contextlib import suppress

from msgspec.structs import replace

from yurt.base.errors import InputError
from yurt.config.project import Project
from yurt.engines.masking import secrets_of
from yurt.model.jobs import Job
from yurt.model.worker import Worker


class RunSecrets:
    """A local job has the caller's environment and files, and a service logs what it is sent."""

    def __init__(self, project: Project, jobs: list[Job]) -> None:
        owners = (*project.jobs.values(), *project.families)
        specs = [*{id(job.worker): job.worker for job in owners}.values()]
        specs += [*project.workers.values(), *(x.member.worker for x in project.pools.values())]
        specs += [service.worker for spec in specs for service in spec.services.values()]
        self.values = secrets_of(*specs) | _in_env_files(project, jobs)

    def add(self, values: set[str]) -> None:
        self.values |= values

    def masked_in(self, worker: Worker) -> Worker:
        if not self.values:
            return worker
        services = {name: self.masked_in(each) for name, each in worker.services.items()}
        return replace(worker, spec=worker.spec.masking(self.values), services=services)


def _in_env_files(project: Project, jobs: list[Job]) -> set[str]:
    """As the files are now, for the jobs that start before those which read them."""
    if not (readers := {job.env_files: job for job in jobs if job.env_files}):
        return set()
    from yurt.config.env_files import EnvFileReader

    reader, found = EnvFileReader(project.workspace, lambda _: None), set[str]()
    for job in readers.values():
        files = tuple(replace(file, required=False) for file in job.env_files)
        with suppress(InputError):  # It is reported when the job is ready, if it is still so.
            found |= reader.env_of(replace(job, env_files=files)).secrets
    return found
