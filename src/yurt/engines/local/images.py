"""Starts workers in images, with a runtime that is looked for only when one is needed."""

import asyncio

from yurt.base.errors import Say
from yurt.engines.local.container import Container, NoShell
from yurt.engines.local.machine import LocalMachine, controllers_of
from yurt.engines.local.runtime import Runtime
from yurt.model.starting import EngineOptions, StartFailed, Waiting
from yurt.model.worker import Worker


class LocalImages:
    def __init__(self, machine: LocalMachine, options: EngineOptions, warn: Say) -> None:
        self._machine, self._options, self._warn = machine, options, warn
        self._runtime: Runtime | None = None
        self._finding = asyncio.Lock()

    async def runtime(self) -> Runtime:
        async with self._finding:
            if self._runtime is None:
                self._runtime = await Runtime.find(self._options.runtime)
                self._label = f"yurt.owner={self._machine.home.name}"
                self._machine.cleanup.register(runtime=self._runtime.program, label=self._label)
        return self._runtime

    async def id_of(self, name: str) -> str:
        runtime = await self.runtime()
        return (await runtime.image(name, lambda _: None)).id

    async def start(self, worker: Worker, name: str, waiting: Waiting) -> Container:
        runtime, box = await self.runtime(), self._machine.home / worker.id
        for key, controller in controllers_of(worker.spec).items():
            if controller not in runtime.abilities.controllers:
                self._warn(f"{key} is not enforced in images: {runtime.name} has no cgroup for it")
        image = await runtime.image(name, waiting)
        while True:
            if not image.has_shell and worker.command[:1] == ("/bin/sh",):
                raise StartFailed(
                    f"{name} has no /bin/sh for a script; write 'run' as a list, "
                    "with no 'dir' or 'path'"
                )
            container = Container(worker, box, self._options.grace, runtime, image)
            try:
                await container.start(self._label)
                break
            except NoShell:
                image.has_shell = False
        if worker.command and not image.has_shell:
            self._warn(f"{name} has no /bin/sh, so its peaks are only sampled")
        elif container.sampler_enforces:
            self._warn(f"{runtime.name} gives no cgroup that yurt can read; memory is best effort")
        return container
