"""Podman, Docker and a registry, each with storage of its own, inside a sandbox."""

import io
import os
import shutil
import subprocess
import tarfile
import urllib.request
from pathlib import Path

from tests.rigs.needs import need, need_programs, until

IMAGE = "localhost/busybox:1"
NO_SHELL = "localhost/no-shell:1"  # Only /busybox.
NO_TAR = "localhost/no-tar:1"
REGISTRY = "127.0.0.1:5000"
PASSWORD, _HASHED = "open-sesame", "$2b$04$3lJqkkt5d.mKZe01zx6nbulwEOHPZzmB9g3gZfEQ3fqHqc4AYcssW"


def root_filesystems(folder):
    """A tar archive for each test image, made from this machine's static busybox."""
    need_programs("busybox")
    applets = subprocess.run(["busybox", "--list"], capture_output=True, text=True).stdout.split()
    archives = {
        IMAGE: folder / "busybox.tar",
        NO_SHELL: folder / "no-shell.tar",
        NO_TAR: folder / "no-tar.tar",
    }
    with tarfile.open(archives[NO_SHELL], "w", dereference=True) as tar:
        tar.add(shutil.which("busybox"), "busybox")
    with tarfile.open(archives[IMAGE], "w", dereference=True) as tar:
        add_folders(tar, "bin/busybox")
        tar.add(shutil.which("busybox"), "bin/busybox")
        for applet in set(applets) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    # busybox's shell finds its own tar, so this one has the machine's shell.
    with tarfile.open(archives[NO_TAR], "w", dereference=True) as tar:
        add_programs(tar, *(f"/bin/{x}" for x in ("sh", "sleep", "cat", "mkdir", "mv", "rm")))
    return archives


def add_programs(tar, *programs):
    """This machine's, with their libraries."""
    add_libraries(tar, *programs)
    for path in map(str, programs):
        add_folders(tar, path)
        tar.add(os.path.realpath(path), path)


def add_libraries(tar, *programs, skip="/nowhere"):
    words = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout.split()
    for path in {word for word in words if word[0] == "/" and word[-1] != ":"}:
        if not path.startswith(str(skip)):
            add_folders(tar, path)
            tar.add(os.path.realpath(path), path)


def add_folders(tar, path):
    """Left to itself, Docker makes them with a mode that lets only root in."""
    for folder in Path(path.lstrip("/")).parents[-2::-1]:
        if str(folder) not in tar.getnames():
            tar.add("/usr", str(folder), recursive=False)


def add_text(tar, name, text, mode=0o644):
    add_folders(tar, name)
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(text.encode()), mode
    tar.addfile(member, io.BytesIO(text.encode()))


class Runtime:
    def __init__(self, sandbox, name, folder, env):
        self.sandbox, self.name = sandbox, name
        self.env = env | {"YURT_RUNTIME": name}
        until(lambda: self.run("version", check=False).returncode == 0, f"{name} to start")
        for image, archive in root_filesystems(folder).items():
            self.add_image(image, archive)

    def run(self, *arguments, check=True):
        return self.sandbox.run(self.name, *arguments, env=os.environ | self.env, check=check)

    def add_image(self, name, archive, *changes):
        self.run(
            "import", *(f"--change={each}" for each in ("ENV PATH=/bin", *changes)), archive, name
        )

    def containers(self):
        return self.run("ps", "--all", "--quiet").stdout.split()


def podman(sandbox, folder):
    need_programs("podman", "runc")
    sandbox.run("mount", "-t", "tmpfs", "run", "/run")
    os.makedirs(leases := "/var/lib/cni", exist_ok=True)
    sandbox.run("mount", "-t", "tmpfs", "leases", leases)
    (folder / "containers.conf").write_text(
        '[containers]\nnetns = "host"\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n'
        f'[engine]\ncgroup_manager = "cgroupfs"\nruntime = "runc"\nevents_logger = "none"\nlock_type = "file"\n'
        f'[network]\nnetwork_config_dir = "{folder}/networks"\n'
    )
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/store"\nrunroot = "/run/store"\n'
    )
    (folder / "registries.conf").write_text(
        f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n'
    )
    names = {
        "CONTAINERS_CONF": "containers",
        "CONTAINERS_STORAGE_CONF": "storage",
        "CONTAINERS_REGISTRIES_CONF": "registries",
    }
    return Runtime(
        sandbox, "podman", folder, {key: f"{folder}/{name}.conf" for key, name in names.items()}
    )


def docker(sandbox, folder, *more_flags, bridge=False):
    need_programs("docker", "dockerd")
    # With an empty /run it finds no containerd but its own.
    sandbox.run("mount", "-t", "tmpfs", "run", "/run")
    (folder / "daemon.json").write_text(f'{{"deprecated-key-path": "{folder}/key.json"}}')
    host = f"unix://{folder}/docker.sock"
    flags = [f"--host={host}", f"--data-root={folder}/data", f"--config-file={folder}/daemon.json"]
    flags += ["--iptables=false", "--ip-forward=false", "--storage-driver=vfs"]
    flags += [] if bridge else ["--bridge=none"]
    sandbox.start("dockerd", *flags, *more_flags, log=folder / "dockerd.log")
    return Runtime(
        sandbox, "docker", folder, {"DOCKER_HOST": host, "DOCKER_CONFIG": str(folder / "client")}
    )


def remapping_docker(sandbox, folder):
    """With userns-remap, so that root in a container is uid 200000 outside."""
    (folder / "subordinate").write_text("daemon:200000:65536\n")
    for file in ("/etc/subuid", "/etc/subgid"):
        need(os.path.exists(file), file)
        sandbox.run("mount", "--bind", folder / "subordinate", file)
    folder.chmod(0o711)
    return docker(sandbox, folder, "--userns-remap=daemon")


def registry(sandbox, folder, user=None):
    """With a user, it lets in only them, by PASSWORD."""
    need_programs("docker-registry")
    config = folder / "registry.yml"
    config.write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}/registry}}}}\nhttp: {{addr: '{REGISTRY}'}}\n"
    )
    if user:
        (folder / "users").write_text(f"{user}:{_HASHED}\n")
        auth = f"auth: {{htpasswd: {{realm: test, path: {folder}/users}}}}\n"
        config.write_text(config.read_text() + auth)
    daemon = sandbox.start("docker-registry", "serve", config, log=folder / "registry.log")

    def answers():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://{REGISTRY}/"
            )
        except OSError:
            return None

    until(lambda: sandbox.call(answers), "the registry").close()
    return daemon
