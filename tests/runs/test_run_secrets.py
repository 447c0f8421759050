"""What a run knows to be secret is masked in all of its logs."""

from pathlib import Path

import pytest

from yurt.engines.services import failing_command
from yurt.model.specs import WorkerSpec


@pytest.mark.slow
def test_a_secret_is_masked_in_other_jobs_and_in_services(work):
    work.env |= {"MINE": "hunter-mine", "UNUSED": "hunter-unused"}
    (work / ".env").write_text("TOKEN=hunter-file\n")
    show = 'echo "<$MINE $UNUSED>"; cat .env'
    service = {"run": f"{show}; touch up; exec sleep 300", "ready": {"command": "test -e up"}}
    work.jobs(
        first={"run": f"{show}; printf 'TOKEN=hunter-%s' made >made.env"},
        owner={
            "run": "true",
            "needs": "first",
            "pass_env": "MINE",
            "env_file": [".env", "made.env"],
            "services": {"web": service},
        },
        last={"run": "cat made.env", "needs": "owner"},
        unused={"run": "true", "when": "manual", "pass_env": "UNUSED"},
    )
    result = work.run()
    shown = "<*********** *************>\nTOKEN=***********\n"
    assert result.log("first") == shown
    assert Path(result.last("owner")["services"]["web"]["log"]).read_text().startswith(shown)
    assert result.log("last") == "TOKEN=***********"


def test_a_secret_is_masked_in_what_a_ready_command_said():
    said = failing_command(WorkerSpec().masking(["hunter2"]), "hunter2 is wrong\n")
    assert said == "its ready command fails: ******* is wrong"
