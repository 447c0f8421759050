"""Runs yurt's commands in ways that spare a test the cost of a process, or of a long wait."""

import io
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

from yurt.cli import group


def yurt_in_process(work, *args):
    """Like `work.yurt`, for a command that starts no job. Not for use from several threads."""
    argv = ["yurt", *map(str, args)]
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8") for _ in "12")
    with (
        chdir(work.path),
        mock.patch.dict(os.environ, work.env, clear=True),
        mock.patch.object(sys, "argv", argv),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        status = group.run()
    texts = (stream.detach().getvalue().decode() for stream in (out, err))
    return subprocess.CompletedProcess(argv, status, *texts)


def with_constant(module, name, value):
    """A `work.prefix` under which yurt runs with another value for one of its constants."""
    code = f"import sys, {module} as m, yurt.cli.main as cli; m.{name} = {value!r}"
    return [sys.executable, "-c", f"{code}; del sys.argv[0]; cli.main()"]
