"""Wrappers that the user has set for cargo and ccache. yurt's own must not displace them."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path


def rustc_wrapper() -> str | None:
    """Such as sccache, whose server would compile out of any step's reach."""
    for name in ("RUSTC_WRAPPER", "CARGO_BUILD_RUSTC_WRAPPER"):
        if name in os.environ:
            return os.environ[name] or None
    here = Path.cwd()
    folders = [f"{each}/.cargo" for each in (here, *here.parents)]
    folders.append(os.environ.get("CARGO_HOME") or os.path.expanduser("~/.cargo"))
    for file in (f"{folder}/{name}" for folder in folders for name in ("config", "config.toml")):
        # A file that cannot be read is for cargo to report.
        with suppress(OSError, ValueError, KeyError, TypeError), open(file, "rb") as opened:
            import tomllib

            return str(tomllib.load(opened)["build"]["rustc-wrapper"]) or None
    return None


def is_ccache_prefix_free() -> bool:
    """False if there is no ccache, or it is set to go through something such as distcc."""
    if not (ccache := shutil.which("ccache")):
        return False
    asked = subprocess.run(
        [ccache, "--get-config", "prefix_command"], stdin=subprocess.DEVNULL, capture_output=True
    )
    return asked.returncode == 0 and not asked.stdout.strip()
