"""The small scripts that stand in for compilers, and the variables that lead a build to them.

A configure step may store their paths. So they last, need nothing of yurt's, and outside a build
just run the real program.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from shlex import quote

from yurt.builds import wrappers
from yurt.errors import YurtError

BUILD_VARIABLE = "YURT_BUILD"
_HIDDEN = "yurt-shims"  # hide.sh knows the folders by this name.
# No `ld`: clang would take it from here even when it links for another machine.
_GCC_PROGRAMS = ("cc1", "cc1plus", "cc1obj", "cc1objplus", "f951", "collect2")
_DRIVER = re.compile(r"(.*-)?(clang(\+\+)?|g?cc|[cg]\+\+)(-[0-9.]+)?|ccache")
_CLANG = re.compile(r"clang(\+\+)?(-[0-9.]+)?")
_HEADING = "#!/bin/sh\n# Written by `yurt build`. Outside a build, it runs the real program.\n"
_AS_STEP = (
    '[ -n "${YURT_BUILD-}" ] && [ -r "$YURT_BUILD/step.sh" ] && . "$YURT_BUILD/step.sh" &&\n'
    '    yurt_step "$yurt_real" "$@"\n'
)
_RUN = 'exec "$yurt_real" "$@"\n'


class Shims:
    def __init__(self, state: Path) -> None:
        self._root = state / "shims"
        if ":" in str(state):
            raise YurtError(f"{state} cannot be in a search path; set YURT_STATE_DIR with no colon")
        self._hide = _source("hide.sh")
        self._wrapper = self._install("bin", {"yurt-step": _source("yurt-step")}) / "yurt-step"
        if not os.access(self._wrapper, os.X_OK):
            raise YurtError(f"programs cannot run from {state}; set YURT_STATE_DIR elsewhere")

    def environment(self, folder: Path, command: tuple[str, ...]) -> dict[str, str]:
        """For the build tool, whose steps are to report to `folder`."""
        script = _HEADING + self._hide + _source("gcc.sh") + _AS_STEP + _RUN
        gcc = self._install(_HIDDEN, dict.fromkeys(_GCC_PROGRAMS, script))
        paths = filter(None, [f"{gcc}/", os.environ.get("COMPILER_PATH")])
        env = {BUILD_VARIABLE: str(folder), "COMPILER_PATH": ":".join(paths)}
        if not wrappers.rustc_wrapper():
            env["RUSTC_WRAPPER"] = str(self._wrapper)
        # ccache splits its prefix at spaces.
        if len(str(self._wrapper).split()) == 1 and wrappers.is_ccache_prefix_free():
            env["CCACHE_PREFIX"] = str(self._wrapper)
        # cargo runs a build script again when PATH changes, if the script asks for that.
        if os.path.basename(command[0]) != "cargo":
            env["PATH"] = self._path(with_ccache="CCACHE_PREFIX" in env)
        return env

    def step_script(self, listener: str) -> str:
        """`listener` is a path to the FIFO that lasts only as long as this process does."""
        values = {"listener": listener, "wrapper": str(self._wrapper)}
        for name in ("cat", "head", "mkfifo", "rm"):  # A step may have any PATH.
            values[name] = shutil.which(name, path=os.defpath) or shutil.which(name) or name
        settings = "".join(f"yurt_{name}={quote(value)}\n" for name, value in values.items())
        return settings + self._hide + _source("step.sh")

    def _path(self, *, with_ccache: bool) -> str:
        """gcc needs no shim here. ccache has one so as not to see, and hash, COMPILER_PATH."""
        scripts, drivers = {}, _drivers()
        for name, path in drivers.items():
            program = os.path.basename(os.path.realpath(path))
            start = f"{_HEADING}{self._hide}yurt_hide\nyurt_real={quote(path)}\n"
            if _CLANG.fullmatch(program):
                scripts[name] = start + _AS_STEP + _RUN
            elif program == "ccache" and with_ccache:
                scripts[name] = start + _RUN
        folders = os.get_exec_path()
        if scripts:
            folders.insert(0, f"{(folder := self._install(_HIDDEN, scripts))}/")
            for name in scripts:  # By this ccache tells that a compiler has been upgraded.
                changed = os.stat(drivers[name]).st_mtime_ns
                os.utime(folder / name, ns=(changed, changed))
        if not shutil.which("yurt-step"):
            folders.append(str(self._wrapper.parent))
        return ":".join(folders)

    def _install(self, name: str, scripts: Mapping[str, str]) -> Path:
        """Under a hash of the content, so that no script ever changes while another build runs."""
        digest = hashlib.blake2b(ascii(sorted(scripts.items())).encode(), digest_size=6).hexdigest()
        folder = self._root / digest / name
        if not all(os.path.exists(folder / program) for program in scripts):
            folder.mkdir(parents=True, exist_ok=True)
            for program, text in scripts.items():
                draft = folder / f".{os.urandom(6).hex()}"
                draft.write_bytes(os.fsencode(text))
                draft.chmod(0o755)
                draft.replace(folder / program)
        return folder


def _source(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _drivers() -> dict[str, str]:
    """The program that each compiler's name stands for on the PATH."""
    found: dict[str, str] = {}
    for folder in dict.fromkeys(os.get_exec_path()):
        if not os.path.isabs(folder) or _HIDDEN in folder:
            continue
        with suppress(OSError):
            for name in filter(_DRIVER.fullmatch, os.listdir(folder)):
                if os.access(path := os.path.join(folder, name), os.X_OK):
                    found.setdefault(name, path)
    return found
