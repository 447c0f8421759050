"""What yurt prints, reports and logs for `--debug` holds no value of `pass_env`."""

from hypothesis import given
from hypothesis import strategies as st

from tests.rigs.workspace import spike
from yurt.engines.masking import Masker

SECRET = "s3cr3t-t0ken"


def test_a_value_that_a_job_prints_is_masked_everywhere(work):
    work.env |= {"DEPLOY": SECRET, "PEM": "first line\nsecond line", "FLAG": "1"}
    script = 'set -x; echo "$PEM" | sed "s/^/> /"; echo "1 $DEPLOY"; exit 1'
    work.jobs(a={"pass_env": ["DEPLOY", "PEM", "FLAG"], "run": script})
    ran = work.yurt("run", "--debug", "--junit", "out.xml", "--report", "out.html")
    texts = [ran.stdout, ran.stderr, work.read("out.xml"), (work / "out.html").read_text()]
    texts.append(work.yurt("logs", "a").stdout)
    assert not any(word in text for text in texts for word in (SECRET, "second line"))
    assert f"1 {'*' * len(SECRET)}\n" in texts[-1]


@given(st.lists(st.sampled_from([b"abab", b"a", b"b", b"c", b"ababac", b"\n"])), st.integers(1, 9))
def test_where_a_stream_is_cut_makes_no_difference(words, step):
    data, masker = b"".join(words), Masker(frozenset({b"ababac", b"bacabb", b"ababacab"}))
    pieces = [masker.feed(data[start : start + step]) for start in range(0, len(data), step)]
    assert b"".join(pieces) + masker.flush() == masker.mask(data)


def test_debug_tells_each_decision(work, cgroups):
    work.jobs(a={"memory": "20MB", "grow": False, "run": spike(30)})
    said = work.yurt("run", "--debug").stderr
    for step in ("a: admitted", "Outcome.OOM", "retrying with 40 MiB", "a: succeeded"):
        assert step in said
    work.env["YURT_DEBUG"] = "1"
    assert "true: admitted" in work.yurt("exec", "--", "true").stderr
    work.env["YURT_DEBUG"] = "0"
    assert work.yurt("exec", "--", "true").stderr == ""
