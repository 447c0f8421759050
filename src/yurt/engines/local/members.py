"""Pool members on this machine. Each is held by a supervisor, a small process of its own.

pools/rosters/KEY             the roster
pools/files/KEY/DIGEST        deployed files
pools/PREFIX/data/INDEX       $YURT_DATA_DIR
pools/PREFIX/logs/INDEX.log
pools/PREFIX/shared/peers     $YURT_PEERS_FILE
pools/PREFIX/members/ID/      what the supervisor and yurt tell each other
"""

import asyncio
import fcntl
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from yurt.base import short_paths
from yurt.base.atomic import write_atomically
from yurt.base.kernel_files import read
from yurt.base.tails import read_tail
from yurt.engines import ports
from yurt.engines.checks import LIVE, OUTPUT_BYTES, READY, command_fails
from yurt.engines.loads import Load
from yurt.engines.members import Condition, Member, Members, Reservation, digest, ended
from yurt.engines.pool_storage import MemberLogs, RosterStore
from yurt.engines.services import LOOPBACK
from yurt.files.transfer import archive
from yurt.machine import lifeline, placement
from yurt.model.ids import MemberId
from yurt.model.observations import Host, Observation, Stage
from yurt.model.pools import MemberSpec
from yurt.model.specs import Check, WorkerSpec
from yurt.model.starting import EngineOptions
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Log, Worker

log = logging.getLogger(__name__)

#: Files in which a supervisor says why a check fails. Each is empty while its check passes.
READINESS, LIVENESS = "readiness", "liveness"
_FORMER_READY_MARK = "ready"
_HERE = "local"
_SUPERVISOR = "yurt.engines.local.member_supervisor"


class Order(msgspec.Struct):
    """What a supervisor is to do. Only that supervisor reads it, once, as it starts."""

    worker: Worker
    options: EngineOptions
    checks: dict[str, Check]
    ports: dict[str, int]
    folder: Path
    reservation: Reservation
    locks: list[int]


class _RosterFiles(RosterStore):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def load(self, key: str) -> tuple[bytes | None, int]:
        with suppress(FileNotFoundError):
            return (self._folder / key).read_bytes(), 0
        return None, 0

    async def save(self, key: str, roster: bytes, version: int) -> bool:
        write_atomically(self._folder / key, roster, fsync=True)
        return True  # `exclusive` has kept the other writers out.

    async def keys(self) -> list[str]:
        return [path.name for path in self._folder.glob("[!.]*")]

    @asynccontextmanager
    async def exclusive(self, key: str) -> AsyncIterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / f".{key}.lock").open("w") as lock:
            while not _try_lock(lock.fileno(), fcntl.LOCK_EX):
                await asyncio.sleep(0.02)
            yield


class LocalMembers(Members):
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        scope = f"{os.uname().nodename} {folder}"
        super().__init__(folder, scope, _RosterFiles(folder / "rosters"), MemberLogs(folder))
        self._options = options
        self._supervisors: list[subprocess.Popen[bytes]] = []

    def runs_on_a_copy(self, spec: MemberSpec) -> bool:
        return spec.inputs is not None or bool(spec.excluded_inputs)

    async def hosts(self, spec: WorkerSpec) -> list[Host]:
        return [Host(_HERE, os.uname().nodename, LOOPBACK)]

    async def observe(self, id_prefix: str, members: dict[str, Member]) -> dict[str, Observation]:
        self._supervisors = [child for child in self._supervisors if child.poll() is None]
        peers = read(f"{self.folder}/{id_prefix}/peers.digest")
        with (
            suppress(FileNotFoundError),
            os.scandir(self.folder / id_prefix / "members") as entries,
        ):
            seen = {
                entry.name: _observe_one(entry.path, members.get(entry.name), peers)
                for entry in entries
            }
            self._gather_loads(id_prefix, seen)
            return seen
        return {}

    async def answers(self, worker_id: str) -> bool:
        return _observe_one(str(self._folder_of(worker_id)), None, "").stage is Stage.RUNNING

    def _gather_loads(self, id_prefix: str, seen: dict[str, Observation]) -> None:
        self._drop_meters(id_prefix, seen)
        for worker_id in self._meters.keys() & seen:
            with suppress(FileNotFoundError), (self._folder_of(worker_id) / "load").open() as file:
                sample = msgspec.json.decode(file.read(), type=Load)
                self._meters[worker_id].add(sample, os.fstat(file.fileno()).st_mtime_ns)

    def port_is_free(self, port: int) -> bool:
        return ports.is_free(port)

    async def prepare(self, member: Member) -> None:
        self._folder_of(member.worker.id).mkdir(parents=True, exist_ok=True)

    async def launch(self, member: Member, reservation: Reservation | None) -> None:
        assert reservation
        folder = self._folder_of(member.worker.id)
        log_file = self.logs.file(member.id.prefix, member.id.index)
        log_file.parent.mkdir(parents=True, exist_ok=True)
        worker = replace(await self._lay_out(member, folder), io=Log(str(log_file), rotates=True))
        with ExitStack() as stack:
            alive = stack.enter_context((folder / "alive").open("x"))
            errors = stack.enter_context(log_file.open("ab"))
            fcntl.flock(alive, fcntl.LOCK_EX)
            locks = [alive.fileno(), *reservation.locks]
            if placement.is_in_login_session():
                locks.append(lifeline.hold_session_open())
                stack.callback(os.close, locks[-1])
            worker = worker.with_cards(reservation.cards)
            order = Order(
                worker, self._options, member.checks, member.ports, folder, reservation, locks
            )
            (folder / "order").write_bytes(msgspec.msgpack.encode(order, enc_hook=str))
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", _SUPERVISOR, f"{folder}/order"],
                stdin=subprocess.PIPE,
                stdout=errors,
                stderr=errors,
                env=os.environ | member.secrets,
                pass_fds=locks,
                cwd="/",
                start_new_session=True,
            )
            self._supervisors.append(supervisor)
        log.debug("started process %d to supervise %s", supervisor.pid, worker.id)
        assert supervisor.stdin
        # The supervisor waits for the end of its input. Were it to move itself, a service that ends
        # right after `pool up` could take it along.
        with supervisor.stdin:
            placement.place_lasting(supervisor.pid, reservation.home, "yurt pool member")

    async def _lay_out(self, member: Member, folder: Path) -> Worker:
        """Make the member's folders and files, and return its worker as it is to run among them."""
        worker, root = member.worker, self.folder / member.id.prefix
        data = folder / "work" if member.is_disposable else root / "data" / str(member.id.index)
        data.mkdir(parents=True, exist_ok=True)
        (signals := folder / "signals").mkdir(parents=True, exist_ok=True)
        if not member.is_disposable and len(bytes(data)) > short_paths.LONGEST_DATA_DIR:
            data.parent.chmod(0o700)
            data = short_paths.shortened(data.parent) / data.name
        await self.publish(member.id.prefix, worker.peers or "", ())
        paths = {
            "YURT_DATA_DIR": data,
            "YURT_PEERS_FILE": root / "shared/peers",
            "YURT_READY_FILE": signals / "ready",
            "YURT_BUSY_FILE": signals / "busy",
            "YURT_DRAIN_FILE": signals / "drain",
        }
        workspace, services = worker.workspace, worker.services.items()
        if member.is_disposable:
            for name in worker.files.inputs or ():
                shutil.copy(workspace / name, data)
            workspace = data
        elif deployed := worker.files.archive:
            await asyncio.to_thread(archive.extract, deployed.path, folder / "work")
            workspace = folder / "work" / deployed.prefix
        return replace(
            worker,
            command=member.probed_command,
            env=worker.env | {name: str(path) for name, path in paths.items()},
            workspace=workspace,
            services={name: replace(service, workspace=workspace) for name, service in services},
            spec=replace(worker.spec, pass_env=(*worker.spec.pass_env, *member.secrets)),
        ).with_files(mounts=() if member.is_disposable else (data, root / "shared", signals))

    async def publish(self, id_prefix: str, peers: str, outdated: Collection[str]) -> None:
        root = self.folder / id_prefix
        if read(f"{root}/peers.digest") != digest(peers):
            (root / "shared").mkdir(parents=True, exist_ok=True)
            write_atomically(root / "shared/peers", peers.encode(), fsync=True)
            write_atomically(root / "peers.digest", digest(peers).encode(), fsync=True)

    async def warn(self, worker_id: str) -> None:
        (self._folder_of(worker_id) / "signals/drain").touch()

    async def stop(self, worker_id: str, only_if: Condition | None = None) -> None:
        if not only_if or await only_if():
            (self._folder_of(worker_id) / "stop").touch()

    async def remove(self, worker_id: str, secrets: Collection[str]) -> None:
        shutil.rmtree(self._folder_of(worker_id), ignore_errors=True)

    async def wipe(self, id_prefix: str, homes: Sequence[Member]) -> list[str]:
        shutil.rmtree(root := self.folder / id_prefix, ignore_errors=True)
        with suppress(OSError):
            short_paths.link_for(root / "data").unlink()
        return [f"{root} could not be deleted"] if root.exists() else []

    def _folder_of(self, worker_id: str) -> Path:
        return self.folder / MemberId.parse(worker_id).prefix / "members" / worker_id


def _observe_one(folder: str, member: Member | None, peers: str) -> Observation:
    try:
        lock = os.open(f"{folder}/alive", os.O_RDONLY)
    except FileNotFoundError:
        if os.path.exists(f"{folder}/stop"):
            return ended(Ending(outcome=Outcome.CANCELLED), None)
        return Observation(stage=Stage.WAITING, node=_HERE)
    is_over = _try_lock(lock, fcntl.LOCK_SH)
    os.close(lock)
    if is_over:
        ending = Ending(outcome=Outcome.LOST, detail="its supervisor died")
        if text := read(f"{folder}/ending"):
            ending = msgspec.json.decode(text, type=Ending)
        return ended(ending, member.worker.limit if member else None)
    lack = _why_unready(folder) or _command_trouble(folder, member, READY)
    # Look for the warning first, so that an idle member is known to be idle since it was warned.
    is_warned = os.path.exists(f"{folder}/signals/drain")
    return Observation(
        stage=Stage.RUNNING,
        node=_HERE,
        ready=lack is None,
        busy=os.path.exists(f"{folder}/signals/busy"),
        is_warned=is_warned,
        unhealthy=read(f"{folder}/{LIVENESS}") or _command_trouble(folder, member, LIVE),
        note=lack,
        peers=peers,
    )


def _why_unready(folder: str) -> str | None:
    """The supervisor's verdict on all but a `ready` command."""
    with suppress(FileNotFoundError):
        return Path(folder, READINESS).read_text(errors="replace") or None
    # Members outlive upgrades, and a supervisor of an earlier release keeps this file instead.
    health = read(f"{folder}/health")
    return None if health == _FORMER_READY_MARK else health or "starting"


def _command_trouble(folder: str, member: Member | None, name: str) -> str | None:
    file = f"{folder}/signals/{name}"
    check = member.checks.get(name) if member else None
    if not (member and check and check.command) or os.path.exists(file):
        return None
    return command_fails(name, read_tail(f"{file}.out", OUTPUT_BYTES).data, member.worker.spec)


def _try_lock(descriptor: int, kind: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return True
    return False
