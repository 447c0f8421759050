import os
from pathlib import Path

import click

from yurt.base.errors import InputError, YurtError
from yurt.base.faults import place
from yurt.cli import terminal
from yurt.config.locate import FILE_NAMES, current_folder, nearest_file

STARTER = """\
# Run everything with `yurt run`, or one job and what it needs with `yurt run test`.

workers:
  small: {memory: 200MB}  # A hard limit. A job that runs out is retried with double.

jobs:
  build:
    # With no `memory`, yurt learns how much to reserve.
    run: echo "building with $YURT_CPUS CPU"

  test:
    needs: [build]
    worker: small
    matrix: {suite: [unit, integration]}
    timeout: 10m
    run: echo "testing $MATRIX_SUITE in $YURT_MEMORY_MB MB"
"""


@click.command("init")
@click.option("-f", "--file", default="yurt.yaml", metavar="FILE", help="Default: yurt.yaml.")
def command(file: str) -> None:
    """Write a starter file.

    \b
    Examples:
      yurt init -f nightly.yaml
    """
    path = Path(file) if os.path.isabs(file) else current_folder() / file
    if path.name == FILE_NAMES[0] and os.path.lexists(other := path.with_name(FILE_NAMES[1])):
        raise InputError(f"{place(other)} already exists, and a new {file} would hide it")
    above = nearest_file() if file in FILE_NAMES else None
    try:
        with path.open("x") as new:
            new.write(STARTER)
    except FileExistsError:
        raise InputError(f"{file} already exists, and was left as it is") from None
    except FileNotFoundError:
        raise InputError(f"the folder of {file} does not exist") from None
    except OSError as error:
        raise YurtError(f"cannot write {file}: {error.strerror}") from None
    if above and above.parent != path.parent:
        terminal.notice(f"in this folder, {file} now takes the place of {place(above)}")
    terminal.say(f"wrote {file}; try: yurt run" + ("" if file == "yurt.yaml" else f" -f {file}"))
