"""A job's services on Nomad: starting them, their readiness, their logs and their endings."""

import asyncio
import logging
import os
import shlex
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from yurt.engines import services
from yurt.engines.checks import last_line, probing_script, service_probe, with_probes
from yurt.engines.masking import masker_for
from yurt.engines.nomad.cluster.limits import KILL_MARGIN
from yurt.engines.nomad.render_tasks import port_labels, task_name, wrapper_arguments
from yurt.engines.nomad.task import evidence
from yurt.engines.nomad.task.task import Task
from yurt.engines.remote import launch, results
from yurt.engines.remote.protocol import DATA, script
from yurt.engines.remote.task import Listing
from yurt.engines.remote.transport import Sidecars
from yurt.engines.services import LOOPBACK, SAY_AFTER_SECONDS, ServiceFailed
from yurt.model.reasons import startup
from yurt.model.specs import Check
from yurt.model.starting import StartFailed, Waiting
from yurt.model.states import Outcome
from yurt.model.worker import Ending, EngineLog, Worker
from yurt.net.failures import Unreachable
from yurt.net.nomad.api import NomadError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
START_TRIES, LOG_TRIES = 6, 10
_NOMAD_LOGS = "alloc/logs"
_KEPT_BYTES = 2000
_LAUNCH = """
box=$NOMAD_ALLOC_DIR/data/$1
until [ -s "$box/pid" ]; do sleep 1; done
[ ! -s "$box/go" ] || exit 0
echo $$ >>"$box/shells"
cat >"$NOMAD_SECRETS_DIR/launch" && echo go >"$box/go" &&
    read -r pid <"$box/pid" && kill -USR1 "$pid"
"""
_WITNESS = """
box=$NOMAD_ALLOC_DIR/data/$1 wrapper=$2 probing=$3
shift 3
mkdir -m 777 "$box" || { [ -d "$box" ]; exit; }
export YURT_READY_FILE=$box/ready
/bin/sh -c "$probing"
/bin/sh -c "$wrapper" yurt "$@" </dev/null >/dev/null 2>&1 &
"""
# PORT HAS_OWN_NETWORK. In a network of its own, a port on the loopback does not count.
_LISTENS = """
hex=$(printf %04X "$0")
for table in /proc/net/tcp /proc/net/tcp6; do
    [ ! -e $table ] || while read -r _ local _ state _; do
        case $1/$state/$local in 1/*7F:* | 1/*01000000:*) ;; */0A/*:$hex) exit 0 ;; esac
    done <$table
done
exit 1
"""
# PORT...: a host name for a service that listens on ::1 alone, and otherwise nothing. A name is
# better than the address, which needs brackets in a URL and must have none elsewhere.
_IPV6_HOST = """
has_6=''
for port; do
    hex=$(printf %04X "$port")
    for table in /proc/net/tcp /proc/net/tcp6; do
        [ ! -e $table ] || while read -r _ local _ state _; do
            case $state/$local in
            0A/00000000000000000000000001000000:$hex) has_6=1 ;;
            0A/*:$hex) exit ;;
            esac
        done <$table
    done
done
[ -n "$has_6" ] || exit
[ ! -r /etc/hosts ] || while read -r address name _; do
    [ "$address" != ::1 ] || { echo "$name"; exit; }
done </etc/hosts
echo ::1
"""
# A socket's path may have only 107 bytes. The wrapper removes the folder that `yurt/tmp` names.
_SHORTEN_DATA_DIR = """
if mkdir -m 700 "/tmp/yurt-$NOMAD_SHORT_ALLOC_ID-$$" 2>/dev/null; then
    set -- "/tmp/yurt-$NOMAD_SHORT_ALLOC_ID-$$"
    mkdir -p "$box/yurt" && echo "$1" >"$box/yurt/tmp" && ln -s "$NOMAD_TASK_DIR" "$1/task" &&
        YURT_DATA_DIR=$1/task/data
fi
"""
_STOP = 'cd "$NOMAD_ALLOC_DIR/data" && for box; do printf %s "${box#*:}" >"${box%:*}/stop"; done'


class _Service:
    def __init__(self, task: Task, job: Worker, name: str) -> None:
        self._task, self.name, self.task_name = task, name, task_name(name)
        self.spec, self.worker = job.spec.services[name], job.services[name]
        self.labels, self._box = port_labels(job, name), f"{DATA}/{self.task_name}"
        self.is_watched = False  # Whether the wrapper runs in it. An image may have no shell.
        self.tail = b""
        self._copied, self._masker = Counter[str](), masker_for(self.worker.spec)

    @property
    def addresses(self) -> dict[str, str]:
        """The variables by which to reach the service, with shell code for values."""
        ports = {port: f"$NOMAD_HOST_PORT_{label}" for port, label in self.labels.items()}
        hosts = [f"$NOMAD_HOST_IP_{label}" for label in self.labels.values()]
        host = hosts[0] if hosts and self.spec.has_own_network else LOOPBACK
        if ports and not self.spec.has_own_network:
            found = f"/bin/sh -c {shlex.quote(_IPV6_HOST)} sh {' '.join(ports.values())}"
            host = f"$(host=$({found}); echo ${{host:-{host}}})"
        return services.address_variables(self.name, host, ports)

    @property
    def _check_inside(self) -> Check | None:
        if (check := self.spec.ready) and check.port and not check.path:
            words = f'"$NOMAD_PORT_{self.labels[check.port]}" {int(self.spec.has_own_network)}'
            return Check(command=("/bin/sh", "-c", f"/bin/sh -c {shlex.quote(_LISTENS)} {words}"))
        if check and check.command:
            return check.executable() if self.spec.command else check
        return None

    async def start(self, folder: str, others: list[str], grace: float) -> None:
        """Raises StartFailed, but not if the task has ended: the service's ending tells of that."""
        problem = ""
        for tries in range(START_TRIES):
            try:
                status, problem = await self._start_once(folder, others, grace)
            except (Unreachable, NomadError) as error:
                status, problem = 1, str(error)
            self.is_watched = status == 0
            lacks_shell = status in (126, 127) and not self.spec.command
            if lacks_shell and self._check_inside:
                fix = "on Nomad only 'ready: {http: PORT/PATH}' can tell that it is ready"
                raise StartFailed(f"the image of the service {self.name} has no /bin/sh, so {fix}")
            if self.is_watched or lacks_shell:
                return
            await self._task.pause(min(0.1 * 2**tries, 2))
            await self._task.refresh()
            if evidence.is_over(self._task.allocation):
                return
        raise StartFailed(f"the service {self.name} could not be reached: {problem}")

    async def _start_once(self, folder: str, others: list[str], grace: float) -> tuple[int, str]:
        shell, check = partial(self._task.shell, sidecar=self.task_name), self._check_inside
        probes = [service_probe(self.spec, check)] if check else []
        if not self.spec.command:
            arguments = wrapper_arguments(self.worker, grace, "witness", self.name)
            scripts = script("wrapper.sh"), probing_script(probes)
            return await shell(_WITNESS, self.task_name, *scripts, *arguments)
        box = f'"$NOMAD_ALLOC_DIR"/data/{self.task_name}'
        ports = {port: f"$NOMAD_PORT_{label}" for port, label in self.labels.items()}
        setup = [
            *_exports(services.own_variables(ports)),
            *([] if self.spec.has_own_network else others),
            f'export YURT_READY_FILE={box}/ready YURT_DATA_DIR="$NOMAD_TASK_DIR/data"',
            'mkdir -m 700 "$YURT_DATA_DIR" || exit 125',
            *([] if self.worker.spec.image else [f"box={box}", _SHORTEN_DATA_DIR]),
            f": >{box}/begun",
        ]
        worker = replace(
            self.worker, command=with_probes(self.worker.command, probes), io=EngineLog()
        )

        async def code() -> AsyncIterator[bytes]:
            yield os.fsencode(launch.script_for(worker, setup, box, folder))

        return await shell(_LAUNCH, self.task_name, stdin=code())

    async def _files(self) -> Listing:
        with suppress(Unreachable, NomadError):
            return await self._task.files(self._box)
        return {}

    async def _text(self, files: Listing, name: str) -> str:
        with suppress(Unreachable, NomadError):
            return await self._task.text(name, files, self._box)
        return ""

    async def trouble(self) -> str | None:
        """Why the service is not ready."""
        if not (check := self.spec.ready):
            # The wrapper takes a while to start a command, and a short job could end it before.
            has_begun = not self.spec.command or "begun" in await self._files()
            return None if has_begun else "its command has not begun"
        if not check.path:
            if "ready" in (files := await self._files()):
                return None
            if check.port:
                return services.not_listening(self.spec, check.port)
            return services.failing_command(self.worker.spec, await self._text(files, "ready.out"))
        assert self._task.allocation
        url = f"/v1/client/allocation/{self._task.allocation['ID']}/checks"
        found = (await self._task.api.get(url) or {}).values()
        own = [result for result in found if result["Check"].removesuffix("-ipv6") == self.name]
        if any(result["Status"] == "success" for result in own):
            return None
        status = max((result.get("StatusCode") or 0 for result in own), default=0)
        return f"port {check.port} " + (f"answers {status}" if status else "does not answer")

    async def ending(self) -> Ending | None:
        """How the service ended, once it has and its wrapper has reported."""
        files = await self._files()
        failure = evidence.ending_of_sidecar(self._task.allocation, self.task_name)
        if result := results.parse_result(await self._text(files, "result")):
            was_stopped = bool(result["stopped"])
            ending = results.ending_from(
                results.Result(result, evicted=""), self.worker, Outcome.OK
            )
            if not was_stopped:
                return services.ended_by_itself(ending)
            if self.spec.command or not failure:
                return services.stopped_by_yurt(ending)
        if failure:
            failure.peak_bytes = await self._sampled_peak(files)
            return services.ended_by_itself(failure)
        return None

    async def ending_unseen(self) -> Ending:
        return Ending(outcome=Outcome.OK, peak_bytes=await self._sampled_peak(await self._files()))

    async def _sampled_peak(self, files: Listing) -> int | None:
        words = (await self._text(files, "seen")).split()[1:2]
        return int(words[0]) or None if words and words[0].isdigit() else None

    async def copy_log(self) -> None:
        folder = self._box if self.spec.command else _NOMAD_LOGS
        with suppress(Unreachable, NomadError):
            files = await self._task.files(folder)
            own = "log" if self.spec.command else f"{self.task_name}.std"
            for name in sorted(files, key=lambda name: files[name]["ModTime"]):
                if name == own or (folder == _NOMAD_LOGS and name.startswith(own)):
                    start, write = self._copied[name], partial(self._write, name)
                    await self._task.copy(name, start, files[name]["Size"], write, folder)

    async def copy_last_of_log(self, *, has_failed: bool) -> None:
        """Nomad's own collector, which an entry point needs, lags behind the task's end."""
        await self.copy_log()
        if self.spec.command or not has_failed:
            return
        for _ in range(LOG_TRIES):
            before = self._copied.total()
            await asyncio.sleep(POLL_SECONDS)
            await self.copy_log()
            if before and self._copied.total() == before:
                return

    def _write(self, name: str, data: bytes) -> None:
        self._copied[name] += len(data)
        self._append(self._masker.feed(data) if self._masker else data)

    def close_log(self) -> None:
        self._append(self._masker.flush() if self._masker else b"")

    def _append(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_KEPT_BYTES:]
        if self.worker.log:
            Path(self.worker.log).touch(0o600)
            with open(self.worker.log, "ab") as file:
                file.write(data)


class Services(Sidecars):
    """A worker's services. With none, every method does nothing."""

    def __init__(self, task: Task, worker: Worker, grace: float) -> None:
        self._task, self._grace = task, grace
        self._services = [_Service(task, worker, name) for name in worker.services]

    def exports(self) -> list[str]:
        return [line for service in self._services for line in _exports(service.addresses)]

    def take_up(self) -> None:
        """Adopt services that another yurt started. Their logs are fetched afresh."""
        for service in self._services:
            service.is_watched = True
            if service.worker.log:
                Path(service.worker.log).unlink(missing_ok=True)

    async def start(self, folder: str, waiting: Waiting) -> None:
        """Return once all are ready. Raises StartFailed."""
        began = time.monotonic()
        for service in self._services:
            log.debug("%s: starting the service %s", self._task.name, service.name)
            await service.start(folder, self.exports(), self._grace)
        for service in self._services:
            while trouble := await service.trouble():
                await self.copy_logs()
                await self._task.pause(POLL_SECONDS)
                await self._task.refresh()
                if await self._has_failure():
                    if failure := await self.failure():
                        raise ServiceFailed(failure)
                    ending = evidence.ending_without_result(self._task.allocation, began=False)
                    raise StartFailed(ending.detail or "", ending.outcome)
                if (waited := time.monotonic() - began) > service.spec.timeout:
                    endings = await self._end()
                    services.never_ready(endings[service.name], service.spec.timeout, trouble)
                    raise ServiceFailed(self._concluded(None, endings))
                if waited > SAY_AFTER_SECONDS:
                    waiting(startup.service(service.name))

    async def _has_failure(self) -> bool:
        if evidence.is_over(self._task.allocation):
            return True
        with suppress(Unreachable, NomadError):
            return "service-failed" in await self._task.files(DATA)
        return False

    async def failure(self) -> Ending | None:
        """End all services before the job has begun. Return the ending if one had failed."""
        ending = self._concluded(None, await self._end())
        return ending if ending.failed_service else None

    async def copy_logs(self) -> None:
        for service in self._services:
            await service.copy_log()

    async def conclude(self, job: Ending) -> Ending:
        if not self._services or job.outcome is Outcome.LOST:
            return job
        return self._concluded(job, await self._end())

    def _concluded(self, job: Ending | None, endings: dict[str, Ending]) -> Ending:
        unlogged = (service for service in self._services if not service.worker.log)
        last_lines = {service.name: last_line(service.tail) for service in unlogged}
        return services.concluded(job, endings, last_lines)

    async def _end(self) -> dict[str, Ending]:
        task, endings = self._task, dict[str, Ending]()
        watched = [service for service in self._services if service.is_watched]
        if watched and not evidence.is_over(task.allocation):
            # A container gets no grace: nothing of it outlives it, so it has nothing to tidy.
            orders = (s.task_name + (":now" if s.worker.spec.image else ":") for s in watched)
            with suppress(Unreachable, NomadError):
                await task.shell(_STOP, *orders, is_quick=True)
        deadline = time.monotonic() + self._grace + KILL_MARGIN
        for service in self._services:
            while not (ending := await service.ending()):
                state = evidence.state_of(task.allocation, service.task_name).get("State")
                # A short job may end before the servers have heard that its services run.
                has_ended = state != "running" and evidence.is_over(task.allocation)
                is_gone = state == "dead" or has_ended
                if not service.is_watched or is_gone or time.monotonic() > deadline:
                    ending = await service.ending_unseen()
                    break
                await asyncio.sleep(POLL_SECONDS / 2)
                if task.changed.is_set():
                    await task.refresh()
            await service.copy_last_of_log(has_failed=ending.outcome is not Outcome.OK)
            service.close_log()
            ending.node = task.allocation["NodeName"] if task.allocation else None
            endings[service.name] = ending
        return endings


def _exports(variables: dict[str, str]) -> Iterator[str]:
    return (f'export {name}="{value}"' for name, value in variables.items())
