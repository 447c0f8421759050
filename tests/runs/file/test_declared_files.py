"""What a run makes of a job's env files, and of inputs and outputs that are not there."""

import asyncio

from tests.rigs.results import log, ran, statuses
from tests.rigs.simulation import Machine
from yurt.runs.file.files import JobFiles


def test_a_job_that_does_not_make_its_output_fails_unless_that_is_optional(run):
    result = run("""
        jobs:
          a: {outputs: [made, "dist/*.whl"], run: touch made}
          b: {needs: a, run: "true"}
          c: {outputs: {path: "*.crash", required: false}, run: "true"}
    """)
    assert statuses(result) == {"a": "failed", "b": "skipped", "c": "succeeded"}
    assert "did not make its output dist/*.whl" in result.job("a").attempts[0].detail


def test_a_mistyped_input_keeps_a_job_out_of_the_cache(run, work):
    (work / "in").touch()
    run("""
        jobs:
          first: {run: "true"}
          typo: {needs: first, cache: true, inputs: [in, "scr/*"], run: "true"}
          meant: {cache: true, inputs: [in, {path: "*.h", required: false}], run: "true"}
    """)
    assert ran(run()) == {"first", "typo"}


def test_an_env_files_secrets_are_masked_and_not_stored(run, work):
    (work / ".env").write_text("db.password=correct-horse\nURL=pg://app:battery-staple@${H:-db}\n")
    result = run("jobs: {a: {env_file: .env, run: printenv db.password URL}}")
    assert log(result, "a") == f"{'*' * 13}\npg://app:{'*' * 14}@db\n"
    stored = b"".join(each.read_bytes() for each in work.state.rglob("*") if each.is_file())
    assert b"correct-horse" not in stored
    assert b"battery-staple" not in stored


def test_a_job_that_is_stopped_while_its_outputs_are_checked_is_no_success(tmp_path, monkeypatch):
    check = JobFiles.check_success

    async def slowly(files, job_id):
        await asyncio.sleep(10)
        return await check(files, job_id)

    monkeypatch.setattr(JobFiles, "check_success", slowly)
    machine = Machine(tmp_path / "state", workspace=tmp_path)
    text = "jobs: {a: {run: 'true', outputs: [missing]}, b: {run: sleep 1; exit 1}}"
    (result,) = machine.simulate(machine.run(text, fail_fast=True))
    assert result.job("a").status == "cancelled"


def test_a_pool_that_no_job_needs_does_not_matter_to_an_engine_without_pools(tmp_path):
    machine = Machine(tmp_path / "state", workspace=tmp_path)
    text = "jobs: {a: {run: 'true'}}\npools: {db: {count: 1, run: sleep 9}}"
    assert machine.simulate(machine.run(text))[0].ok
