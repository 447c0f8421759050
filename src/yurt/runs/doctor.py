"""Finds out what an engine enforces by running a job on it."""

import asyncio

from yurt.base.units import MIB, format_size
from yurt.engines.base import Engine
from yurt.engines.choose import connected
from yurt.model.specs import Memory, WorkerSpec
from yurt.model.starting import EngineOptions, Finding, StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Files, Log, Role, Worker
from yurt.runs.session import owning
from yurt.sizing.fit import why_unschedulable
from yurt.store.store import Store

PROBE_LIMIT = 48 * MIB
PROBE_SECONDS = 120
# The probe doubles a string up to 64 MiB, and holds it long enough for sampling to notice.
_HOG = 'x=x; for i in $(seq 26); do x="$x$x"; done; sleep 2'


async def examine(
    store: Store, options: EngineOptions, image: str | None
) -> tuple[list[Finding], bool]:
    """The findings, and whether memory limits hold at all."""
    async with connected(options, lambda _: None) as engine, owning(store, engine) as owner:
        findings = [Finding("state", True, str(store.folder))]
        if engine.diagnostics:
            findings += await engine.diagnostics.examine()
        probe = await _probe(engine, store, owner, image)
    return [*findings, probe], probe.ok


async def _probe(engine: Engine, store: Store, owner: str, image: str | None) -> Finding:
    home = store.owners / owner
    worker = Worker(
        id=f"yurt-{owner}-probe",
        name="probe",
        project="doctor",
        spec=WorkerSpec(memory=Memory(PROBE_LIMIT), cpu=0.1, image=image),
        command=("/bin/sh", "-c", _HOG),
        env={},
        workspace=home,
        memory=PROBE_LIMIT,
        limit=PROBE_LIMIT,
        cpu=0.1,
        role=Role.JOB,
        io=Log(f"{home}/probe.log"),
        files=Files(inputs=()),
    )
    if refusal := why_unschedulable(engine, worker.spec):
        return Finding("probe", False, f"a job cannot start: {refusal}", "try --image")
    try:
        running = await asyncio.wait_for(engine.start(worker, lambda _: None), PROBE_SECONDS)
    except (StartFailed, TimeoutError) as error:
        return Finding("probe", False, f"a job could not start: {error or 'it found no room'}")
    ending = await running.wait()
    running.acknowledge()
    what = f"a job that outgrew {format_size(PROBE_LIMIT)}"
    if ending.outcome is Outcome.OOM:
        return Finding("probe", True, f"{what} was stopped, and reported as out of memory")
    detail = ending.detail or ending.exit_code
    return Finding("probe", False, f"{what} ended as '{ending.outcome}' ({detail})")
