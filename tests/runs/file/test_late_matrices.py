"""A matrix over what a needed job makes."""

import shutil

import pytest

from tests.rigs.results import ran, statuses, tries

PIPELINE = """
    jobs:
      split:
        inputs: [names]
        outputs: [parts/]
        run: rm -rf parts; mkdir parts; for name in $(cat names); do touch parts/$name; done
      each:
        needs: split
        matrix: {part: {glob: "parts/*"}}
        run: test ! -e "broken-${MATRIX_PART#*/}"
      merge: {needs: each, run: "true"}
"""
A, B, C = (f"each[part=parts/{name}]" for name in "abc")


@pytest.fixture(autouse=True)
def names(work):
    (work / "names").write_text("a\nb\n")


def test_it_has_the_files_of_this_run_and_not_those_of_the_last(run, work):
    assert statuses(run(PIPELINE)) == dict.fromkeys(["split", "merge", A, B], "succeeded")
    (work / "names").write_text("c\n")
    assert set(statuses(run())) == {"split", C, "merge"}


UNTIDY = PIPELINE.replace("rm -rf parts; mkdir", "mkdir -p")


@pytest.mark.parametrize("cache", ["true", "false"])
def test_what_an_earlier_run_left_among_the_new_files_fails_it_every_time(run, work, cache):
    assert run(UNTIDY.replace("[names]", f"[names]\n        cache: {cache}")).ok
    (work / "names").write_text("a\n")
    for resume in (False, True, False):
        result = run(resume=resume)
        assert statuses(result)["merge"] == "skipped"
        assert "split did not write parts/b," in result.job("each").reason
    (work / "parts/b").unlink()
    assert set(statuses(run())) == {"split", A, "merge"}


def test_untouched_files_count_if_none_was_written_or_they_are_kept(run, work):
    assert run(UNTIDY).ok
    (work / "names").write_text("")
    assert ran(run()) == {"split", A, B, "merge"}
    (work / "names").write_text("c\n")
    keeping = UNTIDY.replace("[names]", "[names]\n        keep_outputs: true")
    assert ran(run(keeping)) == {"split", A, B, C, "merge"}


def test_resuming_repeats_only_what_failed_or_changed(run, work):
    (work / "broken-b").touch()
    assert statuses(run(PIPELINE))["merge"] == "skipped"
    (work / "broken-b").unlink()
    assert tries(run(resume=True)) == {"split": 1, A: 1, B: 2, "merge": 1}
    (work / "names").write_text("a\nc\n")
    again = run(resume=True)
    assert tries(again) == {"split": 2, A: 2, B: 2, C: 1, "merge": 2}
    assert (again.ok, statuses(again)[B]) == (True, "skipped")


def test_resuming_from_before_it_was_matched(run, work):
    failed = run(PIPELINE.replace("rm -rf", "test -e fixed; rm -rf"))
    assert statuses(failed) == {"split": "failed", "each": "skipped", "merge": "skipped"}
    (work / "fixed").touch()
    assert tries(run(resume=True)) == {"split": 2, A: 1, B: 1, "merge": 1}


def test_with_no_values_it_makes_no_jobs_and_says_so(run, work, caplog):
    (work / "names").write_text("")
    assert statuses(run(PIPELINE)) == {"split": "succeeded", "merge": "succeeded"}
    assert "each makes no jobs: matrix.part: no file matches parts/*" in caplog.text
    assert tries(run(resume=True)) == {"split": 1, "merge": 1}


def test_a_glob_that_misses_what_was_made_fails_unless_it_is_optional(run):
    result = run(PIPELINE.replace('"parts/*"', '"parts/*.csv"'))
    assert statuses(result) == {"split": "succeeded", "each": "failed", "merge": "skipped"}
    assert "required: false" in result.job("each").reason
    optional = PIPELINE.replace('"parts/*"', '{path: "parts/*.csv", required: false}')
    assert statuses(run(optional)) == {"split": "succeeded", "merge": "succeeded"}


def test_one_of_its_jobs_can_be_named_before_and_after_its_file_is_there(run, work):
    for _ in range(2):
        assert set(statuses(run(PIPELINE, B))) == {"split", B}
    needing = PIPELINE.replace("needs: each", f"needs: ['{A}']")
    assert ran(run(needing, "merge")) == {"split", A, "merge"}
    shutil.rmtree(work / "parts")
    assert statuses(run()) == dict.fromkeys(["split", A, B, "merge"], "succeeded")
    assert "has no such job" in run(PIPELINE, C).job(f"{C} (late)").reason


def test_stages_follow_each_other_and_lines_may_be_late(run):
    result = run("""
        jobs:
          plan: {run: "printf 'x\\\\r\\\\n\\\\ny z \\\\nx' >list"}
          make:
            needs: plan
            matrix: {name: {lines: list, late: true}}
            outputs: ["out/${{ matrix.name }}.txt"]
            run: mkdir -p out; touch "out/$MATRIX_NAME.txt"
          use:
            needs: make
            matrix: {file: {glob: "out/*"}, mode: [1, 2], exclude: [{mode: 2, file: out/x.txt}]}
            run: test -e "$MATRIX_FILE"
    """)
    assert statuses(result) == dict.fromkeys(
        ["plan", "make[name=x]", "make[name=y z]", "use[file=out/x.txt,mode=1]",
         "use[file=out/y z.txt,mode=1]", "use[file=out/y z.txt,mode=2]"],
        "succeeded",
    )  # fmt: skip


def test_a_list_that_was_never_made_is_a_failure(run):
    result = run("jobs: {a: {matrix: {n: {lines: list, late: true}}, run: 'true'}, b: {needs: a, run: 'true'}}")  # fmt: skip
    assert statuses(result) == {"a": "failed", "b": "skipped"}
    assert "list: No such file" in result.job("a").reason


def test_a_dry_run_says_what_is_not_known(work):
    work.write(PIPELINE)
    assert (
        "not known yet: its matrix is matched after split" in work.yurt("run", "--dry-run").stdout
    )
