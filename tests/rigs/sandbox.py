"""Private network, mount and cgroup namespaces, for whatever makes cgroups or listens on ports.

Inside, only the loopback is up, and each cgroup hierarchy is rooted in a new child of the caller's
cgroup. Needs root, and cgroup v1 or hybrid.
"""

import ctypes
import os
import shlex
import signal
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.rigs.needs import IN_GUEST, need, need_programs, until
from yurt.machine import sweep
from yurt.machine.cgroups.mounts import UNIFIED, hierarchies


class Sandbox:
    def __init__(self, parent=None):
        """With a parent, it is another machine on the parent's network."""
        self._mounted = hierarchies()
        need(os.geteuid() == 0 and "memory" in self._mounted, "root on cgroup v1 or hybrid")
        need_programs("unshare", "nsenter", "ip")
        name = f"sandbox-{uuid.uuid4().hex[:8]}"
        above = (
            parent.cgroups if parent else {each.root: each.own for each in self._mounted.values()}
        )
        self.cgroups = {root: f"{own}/{name}" for root, own in above.items()}
        for folder in map(Path, self.cgroups.values()):
            folder.mkdir()
            if (folder / "tasks").exists() and (folder / "cpuset.cpus").exists():
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (folder / setting).write_text((folder.parent / setting).read_text())
        network = (
            ["nsenter", f"--net=/proc/{parent.pid}/ns/net"] if parent else ["unshare", "--net"]
        )
        script = f"{self._remounts()}; ip link set lo up; echo ready; read _"
        self._holder = subprocess.Popen(
            [*self._joining(), *network, "unshare", "--cgroup", "--mount", "sh", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._holder.pid
        assert self._holder.stdout.readline() == b"ready\n"
        #: Put before a command to run it inside, as the same process.
        self.prefix = [
            *self._joining(),
            *("sh", "-c", f'exec nsenter -t {self.pid} -n -m -C sh -c "$0" "$PWD" "$@"'),
            'cd "$0" && exec "$@"',
        ]
        self._thread = ThreadPoolExecutor(1, initializer=self._enter_network)
        self._daemons = []

    def _joining(self):
        files = [
            f"{folder}/{'tasks' if os.path.exists(f'{folder}/tasks') else 'cgroup.procs'}"
            for folder in self.cgroups.values()
        ]
        return [
            "sh",
            "-ec",
            "".join(f"echo 0 >{shlex.quote(file)}; " for file in files) + 'exec "$@"',
            "sh",
        ]

    def _remounts(self):
        steps = []
        for root in self.cgroups:
            names = [name for name, each in self._mounted.items() if each.root == root]
            kind = "cgroup2" if names == [UNIFIED] else f"cgroup -o {','.join(names)}"
            steps.append(f"umount -nl {root}; mount -n -t {kind} cgroup {root}")
        return "; ".join(steps)

    def _enter_network(self):
        with open(f"/proc/{self.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def call(self, function, *args):
        """Call a function whose sockets are inside."""
        return self._thread.submit(function, *args).result()

    def run(self, *command, check=True, **options):
        done = subprocess.run(
            [*self.prefix, *map(str, command)], capture_output=True, text=True, **options
        )
        assert not (check and done.returncode), done.stderr
        return done

    def start(self, *command, log, env=None):
        with open(log, "ab") as output:
            daemon = subprocess.Popen(
                [*self.prefix, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=Path(log).parent,
                start_new_session=True,
            )
        self._daemons.append(daemon)
        return daemon

    def cgroup(self, controller):
        """The root of a hierarchy inside, as a path outside."""
        return Path(self.cgroups[self._mounted[controller].root])

    def close(self):
        self._thread.shutdown()
        until(self._clear, "the sandbox to empty")
        for process in (self._holder, *self._daemons):
            process.communicate()

    def kill_all(self):
        """As a power cut would. Its namespaces stay, to be used again."""

        def kill():
            files = Path(self.cgroup("memory")).rglob("cgroup.procs")
            with suppress(FileNotFoundError, ProcessLookupError):
                pids = {int(pid) for file in files for pid in file.read_text().split()}
                for pid in sorted(pids - {self.pid}):
                    os.kill(pid, signal.SIGKILL)
                return pids == {self.pid}

        until(kill, "the machine to stop")

    def _clear(self):
        for folder in self.cgroups.values():
            # Nomad freezes a task to kill it, and a frozen process cannot exit.
            for below, _, files in os.walk(folder):
                if "freezer.state" in files:
                    Path(below, "freezer.state").write_text("THAWED")
            sweep.kill_below(folder)
        return all([sweep.remove_tree(folder) for folder in self.cgroups.values()])  # noqa: C419


class WholeGuest:
    """In place of a sandbox, in an emulated guest: it has only a loopback, and is thrown away."""

    prefix = ()
    run, start = Sandbox.run, Sandbox.start

    def __init__(self, parent=None):
        assert IN_GUEST
        self._daemons = []

    def call(self, function, *args):
        return function(*args)

    def close(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()


def open_up(sandbox, paths):
    """Inside the sandbox alone, replaces each closed folder by an open one with the same entries."""
    closed = {folder for path in paths for folder in path.parents if not folder.stat().st_mode & 1}
    for folder in sorted(closed):
        entries = {folder / path.relative_to(folder).parts[0] for path in paths if folder in path.parents}  # fmt: skip
        script = 'exec 3<"$0"; mount -t tmpfs open "$0"; for path; do mkdir "$path"; '
        script += 'mount --no-canonicalize --rbind "/proc/self/fd/3/${path##*/}" "$path"; done'
        sandbox.run("sh", "-ec", script, folder, *entries)
