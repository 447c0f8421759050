"""A job that runs by itself has a terminal."""

from contextlib import closing

import pytest

from tests.rigs.needs import until
from tests.rigs.terminal import AWAITS_CTRL_C, CTRL_C, CTRL_Z, Terminal
from tests.rigs.workspace import await_file

pytestmark = pytest.mark.slow
AND_SETTINGS = "stty -g >before; {}; echo $? >status; stty -g >after\n"


@pytest.fixture
def terminal(work):
    with closing(Terminal(work)) as terminal:
        yield terminal


@pytest.mark.parametrize("hides_cgroups", [False, True], ids=["cgroups", "sampling"])
def test_a_debugger_and_a_password(work, hiding_cgroups, hides_cgroups):
    work.prefix = hiding_cgroups if hides_cgroups else []
    work.jobs(
        a={"shell": "python3", "run": "import getpass; word = getpass.getpass(); breakpoint()"}
    )
    with closing(Terminal(work)) as terminal:
        terminal.type(AND_SETTINGS.format("yurt run --json >run.json"))
        terminal.await_text("Password: ")
        terminal.type("hunter2\r")
        terminal.await_text("(Pdb) ")
        terminal.type(CTRL_C)
        terminal.await_text("KeyboardInterrupt")
        terminal.type("word.upper()\rcontinue\r")
        assert (work.read("status"), work.read("after")) == ("0\n", work.read("before"))
    log = work.show().log("a")
    assert ("HUNTER2" in log, "hunter2" in log + terminal.screen, "\r" in log) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(("trap", "keys"), [("", CTRL_C), ("trap '' INT;", CTRL_C * 2)])
def test_ctrl_c_cancels_the_run_and_the_script_around_it(work, terminal, trap, keys):
    work.jobs(a={"run": f"{trap} {AWAITS_CTRL_C}", "retry": [{"when": "exit"}]})
    terminal.type("bash -c 'yurt run; touch went-on'\n")
    work.read("ready")
    terminal.type(keys)
    terminal.await_text("resume with")
    terminal.type("echo $? >status\n")
    assert (work.read("status"), (work / "went-on").exists()) == ("130\n", False)
    assert work.show().outcomes("a") == ["cancelled"]


def test_ctrl_z_gives_the_terminal_back_and_fg_takes_it_again(work, terminal):
    work.jobs(a={"run": "echo ready; read -r word; echo $word >typed"})
    terminal.type("yurt run\n")
    terminal.await_text("ready")
    terminal.type(CTRL_Z)
    terminal.await_text("Stopped")
    terminal.type("echo >shell; fg\n")
    work.read("shell")
    terminal.type("hello\r")
    assert work.read("typed") == "hello\n"


def test_in_the_background_it_leaves_the_keys_alone(work, terminal):
    work.jobs(a={"run": "cat; echo >ended"})
    terminal.type("yurt run &\n")
    assert work.read("ended")


def test_what_it_leaves_writing_still_finishes(work, terminal):
    work.jobs(a={"run": "(sleep 0.2; echo whole >made) &"})
    terminal.type("yurt run\n")
    assert work.read("made") == "whole\n"


def test_several_jobs_keep_the_live_view_around_a_failure(work, terminal):
    work.jobs(bad={"run": "test ! -t 1; seq 3; exit 1"}, slow={"run": await_file("go")})
    terminal.type("yurt run\n")
    terminal.await_text("--- bad ---\r\n1\r\n2\r\n3\r\n")
    until(lambda: "1 running" in terminal.screen.partition("--- bad ---")[2])
    (work / "go").touch()
    terminal.await_text("1 succeeded, 1 failed")
