from pathlib import Path

import click

from yurt.cli import terminal
from yurt.errors import InputError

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
    try:
        with Path(file).open("x") as new:
            new.write(STARTER)
    except FileExistsError:
        raise InputError(f"{file} already exists, and was left as it is") from None
    except FileNotFoundError:
        raise InputError(f"the folder of {file} does not exist") from None
    terminal.say(f"wrote {file}; try: yurt run" + ("" if file == "yurt.yaml" else f" -f {file}"))
