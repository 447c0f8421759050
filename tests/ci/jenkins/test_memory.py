"""Builds and their services that run out of memory, with Jenkins as quick as it really is."""

import re

import pytest

from tests.ci.jenkins.conftest import REAL, SEEN
from tests.rigs.needs import until
from tests.rigs.workspace import MIB, ramp, spike

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.parametrize("site", ["local", "nomad"], indirect=True),
]
# A real agent has 256 MiB on top, of which it uses about half.
SIZE, TOO_MUCH = (256, 560) if REAL else (32, 75)
# As make and npm do, it changes the status.
HUNGRY = f"{spike(TOO_MUCH)} 2>/dev/null || exit 2; echo got $YURT_MEMORY_MB"
BUILDS = 20


def test_every_freestyle_build_is_learned_as_too_small(site):
    site.configure()
    site.serve()
    label = f"yurt,worker=host,memory={SIZE}MB,id={{}}".format
    jobs = [site.jenkins.build(f"j{n}", label(n), HUNGRY, freestyle=True) for n in range(BUILDS)]
    assert {site.jenkins.outcome(job)["result"] for job in jobs} == {"FAILURE"}
    site.await_nothing_left()
    assert [each["too_small_bytes"] for each in site.learned()] == [SIZE * MIB] * BUILDS


def test_a_quick_second_build_waits_to_hear_of_the_first(site):
    site.configure()
    site.serve()
    script = f"{SEEN}; {HUNGRY}"
    job = site.jenkins.build("a", f"yurt,worker=host,memory={SIZE}MB", script, freestyle=True)
    site.outcome_once_seen(job)
    site.jenkins.build("a", "", "", freestyle=True)
    assert f"got {2 * SIZE}" in site.outcome_once_seen(job, 2)["console"]
    site.await_nothing_left()


def test_every_pipeline_is_retried_larger(site):
    site.configure()
    site.serve()
    request = f"worker: 'host', memory: '{SIZE}MB', attempts: 2"
    jobs = [site.jenkins.yurt_node(f"j{n}", request, HUNGRY) for n in range(BUILDS)]
    builds = [site.jenkins.outcome(job) for job in jobs]
    assert [(x["result"], f"got {2 * SIZE}" in x["console"]) for x in builds] == [
        ("SUCCESS", True)
    ] * BUILDS
    said = f"ran out of memory at {SIZE} MiB, plus .*; the next gets {2 * SIZE} MiB"
    assert all(re.search(said, build["description"]) for build in builds)
    failing = site.jenkins.outcome(site.jenkins.yurt_node("bad", request, "echo once; exit 137"))
    assert (failing["result"], failing["console"].splitlines().count("once")) == ("FAILURE", 1)
    # A refusal is not retried either, and shows in the console.
    refused = site.jenkins.outcome(site.jenkins.yurt_node("evil", "image: 'evil'", "true"))
    assert (refused["result"], len(refused["description"].splitlines())) == ("FAILURE", 1)
    assert "no worker for yurt,image=evil: the image 'evil' is not allowed" in refused["console"]
    site.await_nothing_left()
    assert REAL or site.jenkins.admin("errors").json == 0


def test_a_local_agent_grows_in_place_and_the_next_starts_larger(site):
    if site.cluster:
        pytest.skip("Nomad cannot resize")
    site.configure(grow=True)
    site.serve()
    script = f"{SEEN}; {ramp(TOO_MUCH + 60)}; echo got $YURT_MEMORY_MB"
    job = site.jenkins.build("a", f"yurt,worker=host,memory={2 * SIZE}MB", script, freestyle=True)
    assert site.outcome_once_seen(job)["result"] == "SUCCESS"
    site.jenkins.build("a", "", "", freestyle=True)
    (size,) = re.findall(r"got (\d+)", site.outcome_once_seen(job, 2)["console"])
    assert int(size) > 2 * SIZE
    site.await_nothing_left()


def test_a_service_grows_and_its_build_does_not(site):
    serve = (
        'cd "$YURT_DATA_DIR"; echo $YURT_MEMORY_MB >size; exec busybox httpd -f -p $YURT_PORT_WEB'
    )
    services = {
        "db": {"run": f"{spike(45)}; {serve}", "memory": "32MB", "ports": ["web"]},
        "broken": {"run": "echo no licence; false", "memory": "32MB", "ports": ["web"]},
    }
    site.configure(services=services, attempts=1)
    site.serve()
    script = "echo $YURT_MEMORY_MB $(busybox wget -qO- 127.0.0.1:$YURT_SERVICE_DB_PORT_WEB/size)"
    good = site.jenkins.build("a", "yurt,worker=host,service=db", f"{SEEN}; {script}")
    bad = site.jenkins.build("b", "yurt,worker=host,service=broken", "true")
    assert "64 64" in site.outcome_once_seen(good)["console"].splitlines()
    said = "lost its service broken (exited with status 1; it said: no licence)"
    assert said in site.jenkins.outcome(bad)["description"]
    site.await_nothing_left()
    until(lambda: any(x["name"].endswith("/db") and x["used_bytes"] for x in site.learned()))
