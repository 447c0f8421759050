"""Scripts with a #! line."""

import os
import subprocess
import sys

import pytest

from yurt.model.scripts import DEFAULT_SHELL, argv_of


@pytest.fixture
def run(tmp_path):
    def run(script):
        env = os.environ | {"YURT_CODE_FILE": str(tmp_path / "a job.code")}
        argv = argv_of((*DEFAULT_SHELL, "-c", script))
        return subprocess.run(argv, env=env, input="in\n", capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    "line",
    [
        "/bin/bash",
        " /usr/bin/env bash",
        "bash --norc",
        "/bin/bash -",
        "/bin/bash -uo pipefail",
        "/usr/bin/env -S A='b c' bash -u",
        "/usr/bin/env -S A=${HOME} bash",
    ],
)
def test_a_shell_stops_at_the_first_error(run, line):
    done = run(f'#!{line}\nread -r word\n[[ $word ]] && echo "$word $LINENO"\n(exit 7)\necho on')
    assert (done.returncode, done.stdout) == (7, "in 3\n")


def test_a_shell_may_be_told_to_go_on(run):
    assert run("#!/bin/bash +e\nfalse\necho on").stdout == "on\n"


@pytest.mark.parametrize(
    "script",
    [
        f"#!{sys.executable} -u -B\nimport sys\nprint(input(), sys._getframe().f_lineno)",
        '#!/usr/bin/env perl\nchomp($_ = <STDIN>);\nprint "$_ ", __LINE__, "\\n"',
        "#!/usr/bin/awk -f\n\n{ print $0, 3 }",
    ],
)
def test_another_interpreter_has_stdin_and_its_line_numbers(run, script):
    assert run(script).stdout == "in 3\n"


def test_a_missing_interpreter_is_named(run):
    done = run("#!/no/such\n")
    assert (done.returncode, "/no/such" in done.stderr) == (127, True)


@pytest.mark.parametrize(
    "command",
    [
        (*DEFAULT_SHELL, "-c", "#!/bin/sh\nx"),
        (*DEFAULT_SHELL, "-c", "#!!! Take care\nx"),
        (*DEFAULT_SHELL, "-c", "#! Take care\nx"),
        ("python3", "-c", "#!/bin/bash\nx"),
        ("true",),
    ],
)
def test_other_commands_stay_as_they_are(command):
    assert argv_of(command) == command
