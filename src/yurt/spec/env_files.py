"""Files of NAME=VALUE lines, as under `env_file`."""

import io
import os
from collections.abc import Iterable
from pathlib import Path

from dotenv.parser import parse_stream

from yurt.errors import InputError
from yurt.spec.faults import place
from yurt.spec.kinds import variable_name
from yurt.spec.model import EnvFile
from yurt.spec.text import read_text
from yurt.spec.units import MIB


def read_env_files(workspace: Path, files: Iterable[EnvFile]) -> dict[str, str]:
    """The later ones win. No error shows a value, which may be a secret."""
    env: dict[str, str] = {}
    for file in files:
        if not os.path.exists(path := workspace / file.path) and not file.required:
            continue
        text = read_text(path, limit=MIB).text
        for name, value, (written, line), has_error in parse_stream(io.StringIO(text, None)):
            line += written.removesuffix(written.lstrip()).count("\n")  # Blank lines go with it.
            if has_error or (name is not None and not _is_assignment(name, value)):
                raise InputError(f"{place(path, line)}: expected NAME=VALUE, with quotes closed")
            if name and value is not None:
                env[name] = value
    return env


def _is_assignment(name: str, value: str | None) -> bool:
    try:
        return bool(variable_name(name)) and value is not None and "\0" not in value
    except ValueError:
        return False
