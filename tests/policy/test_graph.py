from hypothesis import given, settings
from hypothesis import strategies as st

from yurt.model.jobs import Job
from yurt.model.reasons import causes
from yurt.model.specs import WorkerSpec
from yurt.policy.jobs.graph import Graph, still_done


def job(name, *needs, family=None):
    return Job(name=name, family=family or name, command=(), worker=WorkerSpec(), needs=needs)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sets(st.integers(0, 24), max_size=3), st.booleans()), max_size=25))
def test_a_job_runs_if_all_its_needs_succeeded_and_is_skipped_otherwise(drawn):
    jobs = [job(f"j{n}", *(f"j{k}" for k in needs if k < n)) for n, (needs, _) in enumerate(drawn)]
    succeeds = {f"j{n}": succeeds for n, (_, succeeds) in enumerate(drawn)}
    graph, fates = Graph(jobs), {}
    verdicts = list(graph.begin())
    for ready, cause in verdicts:
        assert ready.name not in fates
        assert (cause is None) == all(fates.get(need) for need in ready.needs)
        fates[ready.name] = not cause and succeeds[ready.name]
        if not cause:
            verdicts += graph.end(ready, None if fates[ready.name] else causes.need_failed(""))
    assert len(fates) == len(jobs)


def test_the_longest_remaining_chain_comes_first():
    jobs = [
        job("lone"),
        job("m[1]", family="m"),
        job("m[2]", family="m"),
        job("b", "m"),
        job("c", "b"),
    ]
    assert Graph(jobs).chain_lengths(lambda _: 1) == {
        "lone": 1,
        "m[1]": 3,
        "m[2]": 3,
        "b": 2,
        "c": 1,
    }


def test_a_changed_job_makes_its_dependents_run_again():
    jobs = [
        job("a"),
        job("m[1]", "a", family="m"),
        job("m[2]", family="m"),
        job("z", "m"),
        job("y", "m[2]"),
    ]
    assert still_done(jobs, ["m[1]", "m[2]", "z", "y"]) == {"m[2]", "y"}
