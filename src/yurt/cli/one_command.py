"""The flags that `exec` and `submit` share, and the job that they describe."""

import os
from typing import Any

import click
from msgspec.structs import replace

from yurt.base import units
from yurt.base.errors import InputError, suggest
from yurt.cli import options
from yurt.config import worker_values
from yurt.config.worker_values import conflicts, parse_cpu_or_all, parse_memory_or_auto
from yurt.model.jobs import Job
from yurt.model.rules import NEVER_RETRY
from yurt.model.specs import Memory, WorkerSpec
from yurt.runs.exec.command import ExecRequest


def _parse_resource(text: str) -> tuple[str, int]:
    name, equals, count = text.partition("=")
    if not equals:
        raise ValueError(f"'{text}' is not NAME=N; write it like licence=1")
    return worker_values.parse_resource_name(name), worker_values.parse_resource_count(count)


flags = options.together(
    click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND..."),
    click.option("--name", help="Names it in the history. A named command's size is learned."),
    click.option(
        "--memory",
        type=options.Parsed("size", parse_memory_or_auto),
        help="A limit, or auto (the default).",
    ),
    click.option("--memory-max", type=options.MEMORY, help="Grow, or retry with more, up to this."),
    click.option(
        "--cpu",
        type=options.Parsed("cores", parse_cpu_or_all),
        help="Cores to reserve, or all. Default: 1.",
    ),
    click.option(
        "--gpu",
        type=options.Parsed("cards", worker_values.parse_gpu),
        help="Graphics cards, or a part of one, such as 0.25.",
    ),
    click.option(
        "--resource",
        "resources",
        type=options.Parsed("NAME=N", _parse_resource),
        multiple=True,
        help="A counted resource, of which there are $YURT_CAPACITY_NAME.",
    ),
    click.option("--image", type=options.IMAGE, help="An OCI image to run in."),
    click.option(
        "--timeout",
        type=options.Parsed("duration", units.parse_timeout),
        help="The time limit of each attempt.",
    ),
    click.option("--worker", metavar="NAME", help="Start from a worker named in yurt.yaml."),
    options.file,
    options.var,
)


def request_from(
    argv: tuple[str, ...],
    name: str | None,
    memory: Memory | str | None,
    memory_max: int | None,
    cpu: float | str | None,
    gpu: float | None,
    resources: tuple[tuple[str, int], ...],
    image: str | None,
    timeout: float | None,
    worker: str | None,
    file: str | None,
    overrides: dict[str, str],
    **engine: Any,
) -> ExecRequest:
    project = None
    if worker or file:
        from yurt.config.load import load

        project = load(file, vars=overrides)
    elif name:  # Only the project's name is needed, so the file may be faulty or missing.
        from yurt.config.bare import bare_project

        project = bare_project(file)
    workers = project.workers if project else {}
    if worker and worker not in workers:
        raise InputError(f"unknown worker '{worker}'; {suggest(worker, workers)}")
    spec = workers[worker] if worker else WorkerSpec()
    if memory:
        spec = replace(spec, memory=memory if isinstance(memory, Memory) else None)
    if cpu:
        spec = spec.with_cpu(cpu)
    spec = replace(spec, image=image or spec.image, resources=spec.resources | dict(resources))
    if gpu is not None:
        spec = replace(spec, gpu=gpu)
    if memory_max:
        spec = replace(spec, memory_max=Memory(memory_max))
    else:
        spec = replace(spec, retry=(NEVER_RETRY,))
    for _, problem in conflicts(spec):
        raise InputError(problem)
    label = name or os.path.basename(argv[0]).encode(errors="replace").decode()
    job = Job(name=label, family=label, command=argv, worker=spec, timeout=timeout)
    return ExecRequest(
        job=job,
        project=replace(project, overrides=overrides) if project and name else None,
        options=options.engine_options(**engine),
        retries=bool(memory_max),
    )
