"""Tasks that the cluster spoils before they have been given a job."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(("unusable", "outcomes"), [(2, ["ok"]), (3, ["lost", "ok"])])
def test_two_are_replaced_without_costing_an_attempt(remote, tmp_path, reuse, unusable, outcomes):
    remote.env["UNUSABLE"] = str(unusable)
    remote.jobs(a={"memory": "32MB", "reuse": reuse, "run": f"echo ran >>{tmp_path}/runs"})
    assert remote.run().outcomes("a") == outcomes
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert list((tmp_path / "node/allocs").iterdir()) == []
