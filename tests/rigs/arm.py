"""An emulated aarch64 machine with Debian's kernel, Python and gcc, and yurt, all in memory."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import requires
from pathlib import Path

from tests.rigs.needs import ROOT, need_programs

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "with-aarch64"
PACKAGES = ("python3", "gcc", "make", "dash", "busybox-static")
UNUSED = re.compile(r"lib(a|hwa|l|t|ub)san\d|perl.*|dpkg|tar")
INIT = """#!/bin/busybox sh
/bin/busybox mkdir -p /applets /proc /sys /dev /tmp /work && /bin/busybox --install -s /applets
/bin/busybox ln -s /bin/busybox /usr/bin/env
export PATH=/usr/bin:/bin:/applets PYTHONPATH=/project:/libraries HOME=/work
mount -t proc proc /proc && mount -t sysfs sys /sys && mount -t devtmpfs dev /dev
mkdir /dev/pts && mount -t devpts devpts /dev/pts
echo 1 >/proc/sys/kernel/yama/ptrace_scope
echo 'user:x:1000:1000::/work:/bin/sh' >/etc/passwd && chmod 1777 /tmp && chown -R 1000 /work
cd /work && su user -c "PATH=$PATH sh -e script"; echo "status $?"
poweroff -f
"""


def run(files):
    """Runs the file `script` among them, as a user and under Yama. Gives all that was printed."""
    need_programs("qemu-system-aarch64", "cpio", "apt-get", "/usr/bin/python3")
    if not (CACHE / "system.cpio").exists():
        _fetch_system()
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name, "root")).mkdir()
        programs = {"init": INIT, "usr/bin/yurt": '#!/bin/sh\nexec python3 -m yurt "$@"\n'}
        programs["usr/bin/yurt-step"] = (ROOT / "src/yurt/builds/yurt-step").read_text()
        for path, text in (programs | {f"work/{key}": text for key, text in files.items()}).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
            (root / path).chmod(0o755)
        shutil.copytree(ROOT / "src/yurt", root / "project/yurt")
        _compile(root / "project")
        shutil.copy(CACHE / "system.cpio", initrd := Path(name, "initrd"))
        _append(root, initrd)
        machine = ["-M", "virt", "-cpu", "cortex-a53", "-m", "1536", "-nic", "none", "-no-reboot"]
        console = ["-display", "none", "-monitor", "none", "-serial", "stdio"]
        kernel = ["-kernel", CACHE / "vmlinuz", "-initrd", initrd]
        kernel += ["-append", "console=ttyAMA0 quiet panic=-1 norandmaps mitigations=off"]
        return _check("qemu-system-aarch64", *machine, *console, *kernel, timeout=900)


def _fetch_system():
    with tempfile.TemporaryDirectory() as name:
        work, root = Path(name), Path(name, "root")
        (work / "lists/partial").mkdir(parents=True)
        settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64"}
        settings |= {"Dir::State::Lists": work / "lists", "Dir::State::status": os.devnull}
        settings |= {"Dir::Cache": work, "APT::Sandbox::User": "root"}
        apt = ["apt-get", *(f"-o{key}={value}" for key, value in settings.items())]
        _check(*apt, "update")
        plan = [*apt, "install", "--simulate", "--no-install-recommends"]
        names = re.findall(r"(?m)^Inst (\S+)", _check(*plan, *PACKAGES))
        kernel = re.search(r"Inst (linux-image-\d\S+)", _check(*plan, "linux-image-cloud-arm64"))[1]
        _check(*apt, "download", kernel, *(n for n in names if not UNUSED.fullmatch(n)), cwd=work)
        for package in work.glob("*.deb"):
            is_kernel = package.name.startswith("linux-image")
            _check("dpkg-deb", "-x", package, work / "kernel" if is_kernel else root)
        wheels = ["--only-binary=:all:", "--platform=manylinux_2_28_aarch64"]
        wheels += ["--platform=manylinux2014_aarch64", f"--target={root}/libraries"]
        wheels.append(f"--python-version={next(root.glob('usr/lib/python3.*')).name[6:]}")
        needed = [line for line in requires("yurt") if "extra ==" not in line]
        _check(sys.executable, "-m", "pip", "install", "--no-compile", *wheels, *needed)
        for unused in ("usr/share/doc", "usr/share/locale", "usr/share/man"):
            shutil.rmtree(root / unused, ignore_errors=True)
        for program in root.glob("usr/lib/gcc/*/*/lto1"):
            program.unlink()
        _compile(root / "libraries", *root.glob("usr/lib/python3.*"))
        CACHE.mkdir(parents=True, exist_ok=True)
        shutil.copy(next(work.glob("kernel/boot/vmlinuz-*")), CACHE / "vmlinuz")
        _append(root, work / "system.cpio")
        shutil.move(work / "system.cpio", CACHE / "draft")
        (CACHE / "draft").replace(CACHE / "system.cpio")


def _compile(*folders):
    """Debian's Python is the same here as there, and is far quicker here."""
    flags = ["-q", "-f", "--invalidation-mode=unchecked-hash"]
    _check("/usr/bin/python3", "-m", "compileall", *flags, *folders)


def _append(folder, archive):
    _check("sh", "-c", 'find . | cpio --quiet -o -H newc >>"$0"', archive, cwd=folder)


def _check(*command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
