"""`--resume` keeps no result that Nomad made from inputs that have since changed."""

from contextlib import closing

import pytest

from tests.rigs.nomad import Cluster
from tests.rigs.workspace import Workspace, await_file

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_results_follow_the_inputs_and_rows_are_not_doubled(tmp_path):
    with (
        closing(Cluster(clients=1)) as cluster,
        closing(Workspace(tmp_path, prefix=cluster.sandbox.prefix, env=cluster.env)) as work,
    ):

        def job(name, before=":", **keys):
            script = f"echo >{work.path}/began-{name}; {before}; cat {name}.in >>{name}.out"
            files = {"inputs": [f"{name}.in"], "outputs": [f"{name}.out"]}
            return {"cpu": 0.1, "memory": "50MB", "run": script, **files, **keys}

        stop = await_file(f"{work.path}/go")
        work.jobs(
            edited=job("edited", stop),
            same=job("same", stop),
            gate=job("gate", await_file(f"{work.path}/open")),
            packed=job("packed", needs="gate"),
            fails=job("fails", needs="packed", inputs=["fails.in", "fails.out"])
            | {"run": f"echo row >>fails.out; test -e {work.path}/go"},
            last={"when": "always", "needs": "fails", "inputs": [], "cpu": 0.1, "run": f"echo >{work.path}/began-last"},
        )  # fmt: skip
        work.shell("echo old | tee edited.in same.in gate.in packed.in fails.in fails.out")
        running = work.start("run")
        for name in ("edited", "same", "gate"):
            work.read(f"began-{name}")
        work.shell("echo new >packed.in; touch open")
        work.read("began-last")
        running.kill()
        work.finish(running)
        work.shell("echo new >edited.in; touch go")
        result = work.run("--resume")
        assert result.code == 0, result
        assert (result.outcomes("edited"), result.outcomes("same")) == (["lost", "ok"], ["ok"])
        made = [work.read(f"{name}.out") for name in ("edited", "same", "packed", "fails")]
        assert made == ["new\n", "old\n", "new\n", "old\nrow\n"]
