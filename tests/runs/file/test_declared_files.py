"""What a run makes of a job's env files, and of inputs and outputs that are not there."""

from tests.rigs.results import log, ran, statuses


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
