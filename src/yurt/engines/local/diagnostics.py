"""What `yurt doctor` says of this machine."""

import os
from collections.abc import Iterator

from yurt.base.kernel_files import read
from yurt.engines.local.container import LocalImages
from yurt.engines.local.machine import LocalMachine
from yurt.model.starting import Finding, StartFailed
from yurt.model.worker import Worker


class LocalDiagnostics:
    def __init__(self, machine: LocalMachine, images: LocalImages) -> None:
        self._machine, self._images = machine, images

    def preview(self, worker: Worker) -> None:
        """The worker itself says all that there is to say."""

    async def examine(self) -> list[Finding]:
        findings = [Finding("capacity", True, str(self._machine.capacity))]
        try:
            findings.append((await self._images.runtime()).examine())
        except StartFailed as error:
            fix = "install Podman or Docker, if jobs name an image"
            findings.append(Finding("images", False, str(error), fix))
        if self._machine.systemd:
            findings.append(Finding("systemd", True, self._machine.systemd))
        return [*findings, *self._examine_cgroups()]

    def _examine_cgroups(self) -> Iterator[Finding]:
        root, problem = self._machine.root, self._machine.no_cgroups
        if root is None:
            assert problem
            text = f"none: {problem}. Memory is kept by sampling, CPU and pids not at all"
            yield Finding("cgroups", False, text, problem.fix)
            return
        parent = os.path.dirname(root.folders[0])
        yield Finding("cgroups", True, f"v{root.version}, below {parent}")
        for controller, what in (("cpu", "weights and quotas"), ("pids", "limits")):
            if controller in root.controllers:
                yield Finding(controller, True, f"{what} are enforced")
            else:
                fix = f"enable the {controller} controller for yurt's cgroup"
                if "/user@" in parent:
                    fix = "set Delegate=cpu memory pids in user@.service"
                yield Finding(controller, False, f"{what} are not enforced", fix)
        if root.caps_swap() or len(read("/proc/swaps").splitlines()) < 2:
            yield Finding("swap", True, "gives no way round a limit")
        else:
            yield Finding("swap", False, "is not counted", "boot with swapaccount=1")
