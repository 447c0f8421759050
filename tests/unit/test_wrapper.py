"""The Nomad task's script, run by itself."""

import os
import subprocess

from tests.rigs.needs import until
from tests.rigs.workspace import is_alive
from yurt.engines.nomad.render import script


def test_a_waiting_task_that_is_stopped_leaves_nothing_to_hold_its_room(work):
    (work / "data").mkdir()
    (work / "sleep").write_text("#!/bin/sh\necho $$ >sleeper; exec /bin/sleep 100\n")
    (work / "sleep").chmod(0o755)
    env = {"NOMAD_ALLOC_DIR": str(work.path), "PATH": f"{work.path}:{os.defpath}"}
    command = ["/bin/sh", "-c", script("wrapper.sh"), "yurt", "60", "10", "0", "1"]
    with subprocess.Popen(command, cwd=work.path, env=env) as wrapper:
        sleeper = int(work.read("sleeper"))
        wrapper.terminate()
    assert wrapper.returncode == 143
    until(lambda: not is_alive(sleeper), "its sleep to end")
