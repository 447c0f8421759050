"""Shells in the places where people start yurt. Only for the guest of with-systemd."""

import os
import shlex
import subprocess
from pathlib import Path

from tests.rigs.needs import PATIENCE, until
from tests.rigs.workspace import YURT, Workspace

UID = 4242
SCOPE = ["systemd-run", "--quiet", "--scope"]
PLACES = {
    "terminal": ["in-session", *SCOPE, "--user"],
    "login": ["in-session"],
    "root": SCOPE,
}


def systemctl(*args):
    return subprocess.run(
        ["systemctl", *args], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


def cgroup_of(pid):
    return Path(f"/sys/fs/cgroup{Path(f'/proc/{pid}/cgroup').read_text().strip()[3:]}")


def await_no_scopes():
    """A manager keeps a file for each transient unit, also for one that has failed."""
    folders = [Path("/run/systemd/transient"), Path(f"/run/user/{UID}/systemd/transient")]
    until(lambda: not any(any(each.glob("yurt-*")) for each in folders), "yurt's scopes to go")


class UnitWorkspace(Workspace):
    """Open to every user."""

    def __init__(self, root):
        super().__init__(root)
        for folder in (self.path, root, root.parent):
            folder.chmod(0o777)
        self.env["PATH"] = f"{Path(YURT).parent}:/usr/local/bin:/usr/bin:/bin"

    def script(self, text):
        """A command that runs it, with this workspace's variables."""
        kept = [name for name in self.env if name.startswith(("YURT_", "DOCKER_", "PATH"))]
        settings = shlex.join(f"{name}={self.env[name]}" for name in kept)
        file = self / f"script-{os.urandom(4).hex()}"
        file.write_text(f"export {settings}\ncd {self.path}\n{text}\n")
        return ["/bin/sh", "-e", str(file)]

    def start_in(self, prefix, text):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [*prefix, *self.script(text)], cwd="/", stdin=subprocess.DEVNULL, text=True, **streams
        )
        self._started.append(process)
        return process

    def run_in(self, prefix, text):
        """Both streams, from a script that must succeed."""
        process = self.start_in(prefix, text)
        output = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 0, output
        return output

    def start_service(self, name, text, *properties):
        flags = [f"--property={each}" for each in properties]
        command = ["systemd-run", "--quiet", "--collect", f"--unit={name}", *flags]
        subprocess.run([*command, *self.script(text)], check=True)
