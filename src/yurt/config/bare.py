"""A project's name and workspace, which even a file with faults, or no file, has."""

import os
import re
from contextlib import suppress

from yurt.base.errors import InputError
from yurt.base.text import read_text
from yurt.config import locate
from yurt.config.project import Project


def bare_project(file: str | os.PathLike[str] | None) -> Project:
    has_file = file or locate.nearest_file()
    path = locate.find_file(file) if has_file else locate.current_folder() / locate.FILE_NAMES[0]
    name = None
    with suppress(InputError):
        text = read_text(path, limit=locate.MAX_FILE_BYTES)
        if line := re.search(r"^project *:.*", text, re.MULTILINE):
            from yurt.config.load import parse_project  # Slow to import.

            name = parse_project(line[0], path, {}).name
    return Project(name=name or locate.default_project_name(path), workspace=path.parent)
