"""Turns what a label requests into a worker, within the administrator's limits."""

from msgspec.structs import replace

from yurt.base.errors import InputError
from yurt.base.units import GIB, SMALLEST_MEMORY, format_size
from yurt.ci.jenkins.controller import job_of
from yurt.ci.jenkins.label import Request, check_allowed, parse_label, without_id
from yurt.config.load import worker_with_vars
from yurt.config.project import Project
from yurt.config.worker_values import conflicts
from yurt.model.specs import DEFAULT_GROWTH, Job, Memory, WorkerSpec
from yurt.policy.sizing.values import SizeKey
from yurt.sizing.services import least_for_services

DEFAULT_MEMORY = GIB


def name_for(label: str, url: str) -> str:
    """The name of a size, shared by every build of a job that asks for the same."""
    return f"{job_of(url)} {without_id(label)}"


def key_for(project: Project, label: str, url: str) -> SizeKey:
    """The worker's sizes leave out the agent's allowance. Raises ValueError to refuse."""
    assert project.jenkins
    request = parse_label(label)
    check_allowed(request, project.jenkins)
    name = name_for(label, url)
    worker = _worker(project, request, name)
    return SizeKey.of(Job(name=name, family=name, command=(), worker=worker))


def _worker(project: Project, request: Request, name: str) -> WorkerSpec:
    jenkins = project.jenkins
    assert jenkins
    spec = WorkerSpec()
    if base := request.worker or jenkins.default_worker:
        try:
            spec = worker_with_vars(project, base, request.vars)
        except InputError:
            raise ValueError(f"the worker '{base}' is not valid with those vars") from None
    if not (request.image or spec.image or request.worker):
        raise ValueError("name an image or a worker")
    # The worker's own constraints may be there for isolation, so a label can only add to them.
    spec = replace(
        spec,
        image=request.image or spec.image,
        cpu=request.cpu or spec.cpu,
        constraints=spec.constraints + request.constraints,
        services=spec.services | {key: jenkins.services[key] for key in request.services},
    )
    left = jenkins.memory_max - least_for_services(spec)
    memory = request.memory or spec.declared or min(DEFAULT_MEMORY, max(left, SMALLEST_MEMORY))
    ceiling = max(0, min(left, spec.memory_max.total(spec.cpu) if spec.memory_max else left))
    if (most := max(memory, request.memory_max or 0)) > ceiling:
        beside = " beside its services" if spec.services else ""
        raise ValueError(
            f"{format_size(most)} is more than the largest size allowed{beside}, "
            f"{format_size(ceiling)}"
        )
    cpu = spec.cpu + sum(service.reserved_cpu for service in spec.services.values())
    if cpu > jenkins.cpu_max:
        raise ValueError(f"{cpu:g} CPU is more than the {jenkins.cpu_max:g} allowed")
    cap = request.memory_max or (
        ceiling if spec.memory_max else min(DEFAULT_GROWTH * memory, ceiling)
    )
    exclusion_key = spec.one_per_node or (name if request.one_per_node else None)
    spec = replace(
        spec,
        memory=Memory(memory),
        memory_max=Memory(cap),
        one_per_node=exclusion_key,
        transfer=True,
        retry=(),
    )
    for _, problem in conflicts(spec):
        raise ValueError(problem)
    return spec
