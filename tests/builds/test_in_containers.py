"""Interception in a container with its runtime's default seccomp profile, and no cgroups."""

import sys
import tempfile
from pathlib import Path

import msgspec
import pytest

from tests.rigs import containers
from tests.rigs.builds import PROGRAM, write_tree
from tests.rigs.containers import IMAGE
from tests.rigs.needs import ROOT, need_programs
from tests.rigs.sandbox import open_up
from tests.rigs.workspace import YURT

pytestmark = pytest.mark.slow
UID = 65534
LIBRARIES = Path(msgspec.__file__).parents[1]  # An environment may borrow them from another.
SCRIPT = f"""
    grep ^Seccomp: /proc/self/status
    {YURT} build --capacity-memory=500MB -- make -s CC=clang && ./app
"""


def run_arguments(work):
    """This machine's programs, and the workspace."""
    need_programs("clang", "make")
    write_tree(work, PROGRAM)
    work.path.chmod(0o777)
    shared = {"/usr", "/etc/alternatives", sys.base_prefix, sys.prefix, str(LIBRARIES), str(ROOT)}
    mounts = [f"{path}:{path}:ro" for path in sorted(shared)] + [f"{work.path}:/tree"]
    mounts += [f"/usr/{name}:/{name}:ro" for name in ("bin", "lib", "lib64") if Path("/usr", name).exists()]  # fmt: skip
    settings = ["--rm", "--network=none", "-w/tree", "-ePATH=/usr/bin", "-eYURT_STATE_DIR=/tree/state"]  # fmt: skip
    return ["run", *settings, *(f"-v{mount}" for mount in mounts)]


def assert_intercepted(done):
    assert done.stdout.split() == ["Seccomp:", "2"]
    assert ("best effort" in done.stderr, "3 steps" in done.stderr) == (True, True), done.stderr
    assert "only gcc" not in done.stderr


def test_docker(work, sandbox):
    with tempfile.TemporaryDirectory() as folder:
        docker = containers.docker(sandbox, Path(folder))
        try:
            done = docker.run(*run_arguments(work), f"--user={UID}", IMAGE, "sh", "-ec", SCRIPT)
        finally:
            sandbox.kill_all()
    assert_intercepted(done)


def test_rootless_podman(work, sandbox):
    need_programs("podman", "runc", "setpriv")
    home = work.root / "home"
    home.mkdir()
    archive = containers.root_filesystems(home)[IMAGE]
    arguments = run_arguments(work)
    # The user must reach these, though a folder above them may be closed to others.
    open_up(sandbox, [work.root, Path(sys.base_prefix), LIBRARIES, ROOT])
    sandbox.run("chown", "-R", f"{UID}:{UID}", work.root)
    user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "env", "-i", "-C", home]  # fmt: skip
    user += [f"HOME={home}", "PATH=/usr/bin", "XDG_RUNTIME_DIR=/run/user"]
    sandbox.run("sh", "-ec", f"mount -t tmpfs run /run; install -d -o{UID} -m700 /run/user")
    podman = [*user, "podman", "--storage-driver=vfs", "--runtime=runc", "--events-backend=none"]
    sandbox.run(*podman, "import", archive, IMAGE)
    assert_intercepted(sandbox.run(*podman, *arguments, IMAGE, "sh", "-ec", SCRIPT))
