"""The shell scripts beside this file."""

from functools import cache
from importlib.resources import files


@cache
def script(name: str) -> str:
    """A script's text, without comments and indentation."""
    lines = (line.strip() for line in files(__package__).joinpath(name).read_text().splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#"))
