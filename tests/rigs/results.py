"""Reading a `RunResult`."""

from pathlib import Path


def statuses(result):
    return {job.name: str(job.status) for job in result.jobs}


def ran(result):
    return {job.name for job in result.jobs if job.attempts}


def tries(result):
    return {job.name: len(job.attempts) for job in result.jobs}


def log(result, job):
    return Path(result.job(job).attempts[-1].log).read_text()
