"""What a run would do, for `--dry-run`."""

import time
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from yurt.config.project import Project
from yurt.engines.base import Engine
from yurt.engines.choose import connected
from yurt.model.jobs import Job
from yurt.model.results import Kind
from yurt.model.specs import Service
from yurt.model.starting import StartFailed
from yurt.policy.jobs.graph import in_order
from yurt.policy.sizing.values import SizeKey
from yurt.runs.file.perform import Request
from yurt.runs.resume.inputs import input_bytes
from yurt.scheduler.observer import Observer
from yurt.scheduler.sizes import JobSizes, limits_for, make_worker, new_record
from yurt.sizing.fit import refuse_unschedulable
from yurt.sizing.job_sizer import JobSizer
from yurt.store.runs import LiveRun
from yurt.store.store import Store


async def preview(store: Store, request: Request, observer: Observer) -> list[dict[str, Any]]:
    """Each job that would run, with its resolved worker, in an order in which they could."""
    left = request.work(store)
    project, jobs = left.project, in_order(left.jobs)
    for warning in project.warnings_for(jobs, sends_inputs=request.sends_inputs):
        observer.notice(f"warning: {warning}")
    if request.resume:
        jobs = [job for job in jobs if job.name not in left.done]
        observer.notice(f"run {request.resume.run}: {len(left.done)} done, {len(jobs)} left")
    run = LiveRun(0, Kind.RUN, "", "yurt-preview", project.name, project.workspace, 0.0, None)
    found = []
    async with connected(request.options, observer.notice) as engine:
        refuse_unschedulable(project.file, jobs, engine)
        sizer = JobSizer.of(store, project, observer.notice, elastic=engine.elastic)
        forecasts = await _forecasts(store, request, project, jobs, engine)
        for job in jobs:
            key = SizeKey.of(job, input_bytes(project.workspace, job))
            sizes = JobSizes(job, key, limits_for(engine, job))
            sizes.settings = settings = sizes.next_settings(sizer)
            spec, now = sizer.worker_of(sizes.key), time.time()
            worker = make_worker(run, 0, sizes, new_record(sizes, 1, None, now, now))
            diagnostics = engine.diagnostics if job.command else None
            found.append(
                {
                    "name": job.name,
                    "needs": job.needs,
                    "runs_again_because": left.reason_to_repeat(job.name),
                    "late": bool(job.stands_for),
                    "command": job.command,
                    "args": job.args or (),
                    "dir": job.dir,
                    "path": job.path,
                    "env_file": [each.path for each in job.env_files],
                    **asdict(job.control),
                    "cache_forecast": forecasts.get(job.name),
                    "timeout": job.timeout,
                    "auto": spec.memory is None,
                    "declared_bytes": spec.declared,
                    "memory_bytes": settings.memory,
                    "memory_max_bytes": spec.memory_cap(spec.cpu, sizes.own_limits.memory),
                    "cpu": settings.cpu,
                    "cpu_max": spec.cpu_max,
                    "pids_max": spec.pids_max,
                    "image": spec.image,
                    "env": job.env | spec.env,
                    "pass_env": spec.pass_env,
                    "constraints": [str(each) for each in spec.constraints],
                    "one_per_node": spec.one_per_node is not None,
                    "cgroup_v1_override": spec.cgroup_v1_override,
                    "cgroup_v2_override": spec.cgroup_v2_override,
                    "retry_rules": len(spec.retry),
                    "services": {
                        name: _service(each, sizes.services[name])
                        for name, each in spec.services.items()
                    },
                    "rendered": diagnostics.preview(worker) if diagnostics else None,
                }
            )
    return found


async def _forecasts(
    store: Store, request: Request, project: Project, jobs: list[Job], engine: Engine
) -> dict[str, dict[str, Any]]:
    if not (cached := [job for job in jobs if job.control.cache]):
        return {}
    from yurt.runs.cache.forecast import forecast
    from yurt.runs.cache.lookups import Lookups

    images: dict[str, str | None] = {}
    for name in {name for job in cached for name in job.worker.images}:
        with suppress(StartFailed):  # An image that is not here yet differs from any that was.
            images[name] = (
                await engine.images.id_of(name, may_pull=False) if engine.images else None
            )
    cluster = engine.connection.name if engine.connection else None
    lookups = Lookups(store.folder, project, {job.name for job in jobs}, cluster, images)
    found = forecast(lookups, jobs, may_hit=request.use_cache)
    return {name: {"hit": not each.miss, **asdict(each)} for name, each in found.items()}


def _service(service: Service, memory: int) -> dict[str, Any]:
    return {
        "command": service.command,
        "args": service.args,
        "image": service.worker.image,
        "declared_bytes": service.worker.declared,
        "memory_bytes": memory,
        "cpu": service.reserved_cpu,
        "ports": {name: number or None for name, number in service.ports.items()},
        "ready": service.ready and asdict(service.ready),
        "timeout": service.timeout,
        "env": service.worker.env,
        "pass_env": service.worker.pass_env,
    }
