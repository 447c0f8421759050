"""Whether yurt may be cargo's wrapper for rustc, without displacing one of the user's."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# Subcommands that read the configuration of the current folder alone.
_COMMANDS = {"build", "b", "check", "c", "clippy", "doc", "d", "test", "t", "bench", "rustc"}


def is_wrapper_free(command: Sequence[str]) -> bool:
    """Say yes only if cargo is the build tool: otherwise its configuration cannot be known."""
    if os.path.basename(command[0]) != "cargo" or not _COMMANDS.intersection(command[1:3]):
        return False
    if any(word.startswith(("--config", "-C")) for word in command):
        return False
    if "RUSTC_WRAPPER" in os.environ or "CARGO_BUILD_RUSTC_WRAPPER" in os.environ:
        return False
    here = Path.cwd()
    folders = [f"{folder}/.cargo" for folder in (here, *here.parents)]
    folders.append(os.environ.get("CARGO_HOME") or os.path.expanduser("~/.cargo"))
    for file in (f"{folder}/{name}" for folder in folders for name in ("config", "config.toml")):
        # A file that cannot be read is for cargo to report.
        with suppress(OSError, ValueError, TypeError), open(file, "rb") as opened:
            import tomllib

            settings = tomllib.load(opened)
            if "include" in settings or "rustc-wrapper" in settings.get("build", {}):
                return False
    return True
