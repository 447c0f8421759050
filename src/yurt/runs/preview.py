"""What a run would do, for `--dry-run`."""

from typing import Any

from yurt.policy.graph import in_order
from yurt.runs.learning import Learning, measure_inputs
from yurt.runs.opening import resumed_selection
from yurt.runs.session import Request, connected
from yurt.runs.state import Observer
from yurt.runs.workers import first_settings, limits_for, make_worker, refuse_misfits
from yurt.store.store import Store


async def preview(store: Store, request: Request, observer: Observer) -> list[dict[str, Any]]:
    """Each job with its resolved worker, in an order in which they could run."""
    project, selection = request.project, request.selection
    if request.resume:
        selection = resumed_selection(request.resume, project, selection)
    jobs = in_order(project.select(selection))
    learning = Learning(store.sizes, project.name)
    found = []
    async with connected(request.options, observer.notice) as engine:
        refuse_misfits(project, jobs, engine)
        for job in jobs:
            spec, limits = job.worker, limits_for(engine, job)
            input_bytes = measure_inputs(project.workspace, job.inputs) if job.inputs else None
            settings = first_settings(job, limits, learning, input_bytes)
            worker = make_worker(
                project,
                job,
                settings,
                limits,
                worker_id="yurt-preview",
                run="0",
                attempt=1,
                log=None,
            )
            found.append(
                {
                    "name": job.name,
                    "needs": job.needs,
                    "command": job.command,
                    "timeout": job.timeout,
                    "auto": spec.memory is None,
                    "declared_bytes": spec.declared,
                    "memory_bytes": settings.memory,
                    "memory_max_bytes": spec.memory_cap(spec.cpu, limits.memory),
                    "cpu": spec.cpu,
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
                    "rendered": engine.preview(worker),
                }
            )
    return found
