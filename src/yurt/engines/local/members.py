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

from yurt.base import short_paths
from yurt.base.kernel_files import read
from yurt.engines.checks import LIVE, OUTPUT_BYTES, READY, command_fails
from yurt.engines.local import ports
from yurt.engines.members import Load, Member, Members, Reservation, digest, ended
from yurt.engines.services import LOOPBACK
from yurt.files.transfer import archive
from yurt.machine import placement, relay
from yurt.model.ids import MemberId
from yurt.model.observations import Host, Observation, Stage
from yurt.model.specs import Check, MemberSpec, WorkerSpec
from yurt.model.starting import EngineOptions
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Worker

log = logging.getLogger(__name__)

_HERE = "local"


class Order(msgspec.Struct):
    """What a supervisor is to do."""

    worker: Worker
    options: EngineOptions
    checks: dict[str, Check]
    ports: dict[str, int]
    folder: Path
    home: Path
    locks: list[int]
    elastic_limit: int | None


class LocalMembers(Members):
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        super().__init__(folder)
        self.scope = f"{os.uname().nodename} {folder}"
        self._options = options
        self._rosters = folder / "rosters"
        self._supervisors: list[subprocess.Popen[bytes]] = []

    async def load(self, key: str) -> tuple[bytes | None, int]:
        with suppress(FileNotFoundError):
            return (self._rosters / key).read_bytes(), 0
        return None, 0

    async def save(self, key: str, roster: bytes, version: int) -> bool:
        replace_file(self._rosters / key, roster)  # `exclusive` has kept the others out.
        return True

    async def keys(self) -> list[str]:
        return [path.name for path in self._rosters.glob("[!.]*")]

    @asynccontextmanager
    async def exclusive(self, key: str) -> AsyncIterator[None]:
        self._rosters.mkdir(parents=True, exist_ok=True)
        with (self._rosters / f".{key}.lock").open("w") as lock:
            while not _try_lock(lock.fileno(), fcntl.LOCK_EX):
                await asyncio.sleep(0.02)
            yield

    def runs_on_a_copy(self, spec: MemberSpec) -> bool:
        return spec.inputs is not None

    async def hosts(self, spec: WorkerSpec) -> list[Host]:
        return [Host(_HERE, os.uname().nodename, LOOPBACK)]

    async def observe(self, id_prefix: str, members: dict[str, Member]) -> dict[str, Observation]:
        self._supervisors = [
            supervisor for supervisor in self._supervisors if supervisor.poll() is None
        ]
        peers = read(f"{self.folder}/{id_prefix}/peers.digest")
        with (
            suppress(FileNotFoundError),
            os.scandir(self.folder / id_prefix / "members") as entries,
        ):
            return {
                each.name: _observe_one(each.path, members.get(each.name), peers)
                for each in entries
            }
        return {}

    async def load_of(self, worker_id: str) -> Load | str:
        folder = self._folder_of(worker_id)
        text = "" if (folder / "ending").exists() else read(f"{folder}/load")
        return msgspec.json.decode(text, type=Load) if text else "it has not been measured yet"

    def port_is_free(self, port: int) -> bool:
        return ports.is_free(port)

    async def prepare(self, member: Member) -> None:
        self._folder_of(member.worker.id).mkdir(parents=True, exist_ok=True)

    async def launch(self, member: Member, reservation: Reservation | None) -> None:
        assert reservation
        folder, root = self._folder_of(member.worker.id), self.folder / member.id.prefix
        data = folder / "work" if member.is_disposable else root / "data" / str(member.id.index)
        log_file = self.log_file(member.id.prefix, member.id.index)
        for each in (data, log_file.parent, folder / "signals"):
            each.mkdir(parents=True, exist_ok=True)
        if not member.is_disposable and len(bytes(data)) > short_paths.LONGEST_DATA_DIR:
            data.parent.chmod(0o700)
            data = short_paths.shortened(data.parent) / data.name
        await self.publish(member.id.prefix, member.worker.peers or "", ())
        paths = {
            "YURT_DATA_DIR": data,
            "YURT_PEERS_FILE": root / "shared/peers",
            "YURT_READY_FILE": folder / "signals/ready",
            "YURT_BUSY_FILE": folder / "signals/busy",
            "YURT_DRAIN_FILE": folder / "signals/drain",
        }
        spec, workspace = member.worker.spec, member.worker.workspace
        if member.is_disposable:
            for name in member.worker.inputs or ():
                shutil.copy(workspace / name, data)
            workspace = data
        elif member.worker.archive:
            await asyncio.to_thread(archive.extract, member.worker.archive, folder / "work")
            workspace = folder / "work" / member.worker.archive_prefix
        worker = msgspec.structs.replace(
            member.worker,
            env=member.worker.env | {name: str(path) for name, path in paths.items()},
            log=str(log_file),
            workspace=workspace,
            services={
                name: msgspec.structs.replace(each, workspace=workspace)
                for name, each in member.worker.services.items()
            },
            spec=msgspec.structs.replace(spec, pass_env=(*spec.pass_env, *member.secrets)),
            mounts=() if member.is_disposable else (data, root / "shared", folder / "signals"),
        )
        with ExitStack() as stack:
            alive = stack.enter_context((folder / "alive").open("x"))
            errors = stack.enter_context(log_file.open("ab"))
            fcntl.flock(alive, fcntl.LOCK_EX)
            locks = [alive.fileno(), reservation.lock]
            if placement.is_in_login_session():
                locks.append(relay.hold_session_open())
                stack.callback(os.close, locks[-1])
            order = Order(
                worker,
                self._options,
                member.checks,
                member.ports,
                folder,
                reservation.home,
                locks,
                reservation.elastic_limit,
            )
            (folder / "order").write_bytes(msgspec.msgpack.encode(order, enc_hook=str))
            supervisor = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "yurt.engines.local.member_supervisor",
                    f"{folder}/order",
                ],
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
        # It waits for the end of its input. Were it to move itself, a service that ends right
        # after `pool up` could take it along.
        with supervisor.stdin:
            placement.place_member(supervisor.pid, reservation.home)

    async def publish(self, id_prefix: str, peers: str, outdated: Collection[str]) -> None:
        root = self.folder / id_prefix
        if read(f"{root}/peers.digest") != digest(peers):
            (root / "shared").mkdir(parents=True, exist_ok=True)
            replace_file(root / "shared/peers", peers.encode())
            replace_file(root / "peers.digest", digest(peers).encode())

    async def warn(self, worker_id: str, *, is_due: bool) -> None:
        file = self._folder_of(worker_id) / "signals/drain"
        if is_due:
            file.touch()
        else:
            file.unlink(missing_ok=True)

    async def stop(self, worker_id: str) -> None:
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
        text = read(f"{folder}/ending")
        ending = (
            msgspec.json.decode(text, type=Ending)
            if text
            else Ending(outcome=Outcome.LOST, detail="its supervisor died")
        )
        return ended(ending, member.worker.limit if member else None)
    note = read(f"{folder}/health") or "starting"
    if note == "ready":
        note = _command_trouble(folder, member, READY) or note
    is_warned = os.path.exists(f"{folder}/signals/drain")  # Before it is asked whether it is busy.
    return Observation(
        stage=Stage.RUNNING,
        node=_HERE,
        ready=note == "ready",
        busy=os.path.exists(f"{folder}/signals/busy"),
        is_warned=is_warned,
        unhealthy=read(f"{folder}/liveness") or _command_trouble(folder, member, LIVE),
        note=None if note == "ready" else note,
        peers=peers,
    )


def _command_trouble(folder: str, member: Member | None, name: str) -> str | None:
    file, output = f"{folder}/signals/{name}", b""
    if not (member and name in member.checks and member.checks[name].command):
        return None
    if os.path.exists(file):
        return None
    with suppress(OSError), open(f"{file}.out", "rb") as said:
        said.seek(max(0, said.seek(0, os.SEEK_END) - OUTPUT_BYTES))
        output = said.read()
    return command_fails(name, output, member.worker.spec)


def _try_lock(descriptor: int, kind: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return True
    return False


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, also after a power cut."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
