"""The autoscaler, against real Nomad and Prometheus."""

import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack, closing, suppress

import pytest

from tests.rigs.http import request
from tests.rigs.needs import ROOT, need_programs, until
from tests.rigs.nomad import Cluster
from tests.rigs.scaling import POLICY, Bench
from tests.rigs.workspace import YURT
from yurt.net.nomad.api import Api
from yurt.scaling.groups.jobs import ChangedMeanwhile, NomadJobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

AUTOSCALE = ("--autoscaler-enabled", "--autoscaler-evaluation-interval=0.5")


def test_real_load_scales_only_the_middle_group_out_and_idleness_scales_it_in(work):
    meta = {
        "sherpa_enabled": "true",
        "sherpa_min_count": "1",
        "sherpa_max_count": "2",
        "sherpa_cooldown": "1",
        "sherpa_scale_out_cpu_percentage_threshold": "80",
        "sherpa_scale_in_cpu_percentage_threshold": "30",
    }
    (flag := work / "busy").touch()
    load = f"n=0; while [ -e {flag} ] && [ $n -lt 200000000 ]; do n=$((n+1)); done; exec sleep 3000"
    work.serve(*AUTOSCALE, "--policy-engine-nomad-meta-enabled")
    work.submit("shop", proxy=[1], render=[1, meta, load], cron=[1, {"owner": "ops"}])
    until(lambda: work.counts("shop") == [1, 2, 1], "scaling out")
    assert work.ask("POST", "/v1/policy/shop/cron", POLICY).status == 405
    flag.unlink()
    # An event is listed before it is carried out, and completed after.
    until(lambda: work.ask("GET", "/v1/scale/status").text.count("Completed") == 2, "scaling in")
    assert work.counts("shop") == [1, 1, 1]
    events = sorted(
        (each["shop:render"] for each in work.ask("GET", "/v1/scale/status").json.values()),
        key=lambda each: each["Time"],
    )
    assert [(each["Source"], each["Meta"]["nomad-cpu-threshold"]) for each in events] == [
        ("InternalAutoscaler", "80.00"),
        ("InternalAutoscaler", "30.00"),
    ]
    work.cluster.api("DELETE", "/v1/job/shop")
    until(lambda: work.ask("GET", "/v1/policies").json == {}, "the policy to go")


def test_each_group_is_judged_on_its_own_and_a_deployment_is_left_alone(work):
    work.submit("shop", cooling=[1], free=[0], broken=[1])
    work.submit("fresh", deploys=True, web=[1])
    until(lambda: work.cluster.api("GET", "/v1/job/fresh/deployment"))
    dry = work.serve(*AUTOSCALE, "--dry-run")
    work.ask("POST", "/v1/policy/shop/cooling", POLICY | {"Cooldown": 600})
    work.ask("POST", "/v1/scale/out/shop/cooling?count=1")
    work.ask(
        "POST",
        "/v1/policy/shop",
        {
            "gone": POLICY,
            "cooling": POLICY | {"Cooldown": 600, "MinCount": 3},
            "broken": POLICY | {"DemandQuery": "q"},
            "free": POLICY,
        },
    )
    work.ask("POST", "/v1/policy/fresh/web", POLICY | {"MinCount": 2})
    until(lambda: work.reason("shop:free").startswith("this is a dry run; otherwise 1"))
    assert work.counts("shop") == [2, 0, 1]
    dry.terminate()
    dry.wait()
    work.serve(*AUTOSCALE)
    until(
        lambda: (
            work.counts("shop") == [2, 1, 1]
            and work.reason("fresh:web")
            and work.reason("shop:cooling")
        )
    )
    assert work.reason("shop:cooling").startswith("cooling down")
    assert "--metric-provider-prometheus-addr" in work.reason("shop:broken")
    assert (work.reason("fresh:web").partition(";")[0], work.counts("fresh")) == (
        "it is being deployed",
        [1],
    )
    assert work.cluster.api("GET", "/v1/job/fresh/deployment")["Status"] == "running"


def test_a_deploy_between_looking_and_scaling_is_not_overwritten(work):
    work.submit("shop", web=[1])

    async def call(method, *arguments):
        async with AsyncExitStack() as stack:
            stack.push_async_callback((api := Api(env=work.cluster.env)).close)
            return await method(NomadJobs(api), *arguments)

    job = work.cluster.sandbox.call(asyncio.run, call(NomadJobs.job, "shop"))
    work.submit("shop", web=[3])
    with pytest.raises(ChangedMeanwhile):
        work.cluster.sandbox.call(asyncio.run, call(NomadJobs.scale, job, "web", 2, ""))
    assert work.counts("shop") == [3]


def test_prometheus_drives_checks_and_pools_and_scrapes_the_server(work, tmp_path):
    need_programs("prometheus")

    def backlog(number):
        (work / "draft").write_text(f"backlog {number}\n")
        (work / "draft").replace(work / "backlog.txt")

    backlog(30)
    sandbox = work.cluster.sandbox
    config = {
        "global": {"scrape_interval": "250ms"},
        "scrape_configs": [
            {
                "job_name": "load",
                "metrics_path": "/backlog.txt",
                "static_configs": [{"targets": ["127.0.0.1:9001"]}],
            },
            {"job_name": "yurt", "static_configs": [{"targets": ["127.0.0.1:9002"]}]},
        ],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    daemons = [
        sandbox.start(
            sys.executable,
            "-m",
            "http.server",
            "-b127.0.0.1",
            f"-d{work.path}",
            9001,
            log=tmp_path / "load.log",
        ),
        sandbox.start(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:9090",
            log=tmp_path / "prometheus.log",
        ),
    ]
    work.pools(
        p={
            "run": "sleep 3000",
            "scale": {
                "min": 0,
                "max": 5,
                "cooldown": "0s",
                "stabilization": "1s",
                "demand": {"query": "sum(backlog)", "per_member": 10},
            },
        }
    )
    work.serve(
        *AUTOSCALE,
        "--policy-engine-nomad-meta-enabled",
        "--metric-provider-prometheus-addr=http://127.0.0.1:9090",
        listen="127.0.0.1:9002",
    )
    check = {"Enabled": True, "Provider": "prometheus", "Query": "sum(backlog)"}
    checks = {
        "high": check
        | {"ComparisonOperator": "greater-than", "ComparisonValue": 25, "Action": "scale-out"},
        "low": check
        | {"ComparisonOperator": "less-than", "ComparisonValue": 2, "Action": "scale-in"},
    }
    meta = {
        "sherpa_enabled": "true",
        "sherpa_min_count": "0",
        "sherpa_max_count": "2",
        "sherpa_cooldown": "1",
        "sherpa_external_checks": json.dumps(checks),
    }
    work.submit("builds", linux=[1, meta])
    for waiting, count, members in ((30, 2, 3), (0, 0, 0), (30, 2, 3)):
        backlog(waiting)
        until(lambda count=count: work.counts("builds") == [count], f"{count} allocations")
        work.await_members("p", state=["ready"] * members)
    query = "/api/v1/query?query=yurt_scaling_events_total{group=%22p%22,direction=%22out%22}"
    until(
        lambda: (
            [
                each["value"][1]
                for each in work.ask("GET", query, url="http://127.0.0.1:9090").json["data"][
                    "result"
                ]
            ]
            == ["2"]
        ),
        "the scrape",
    )
    for daemon in daemons:
        daemon.kill()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_standby_takes_over_with_every_policy_and_scales_nothing_twice(work, fate):
    work.submit("shop", web=[1])
    seconds = {"RENEW": 0.5, "VALID": 5, "TAKE_OVER": 6}
    settings = {f"scaling.groups.leadership.{name}_SECONDS": seconds[name] for name in seconds}
    first = work.serve(*AUTOSCALE, settings=settings)
    work.ask("POST", "/v1/policy/shop/web", POLICY | {"Cooldown": 600, "MinCount": 2})
    until(lambda: work.counts("shop") == [2])
    work.env["YURT_STATE_DIR"] += "-second"
    second = work.serve(*AUTOSCALE, settings=settings)
    redirect = work.ask("POST", "/v1/scale/out/shop/web?count=2")
    assert (redirect.status, redirect.headers["Location"]) == (
        307,
        f"{first.url}/v1/scale/out/shop/web?count=2",
    )
    wants_more = POLICY | {"Cooldown": 600, "MinCount": 3, "ScaleInCount": 1}
    assert (
        work.yurt("policy", "write", "shop", "-", input=json.dumps({"web": wants_more})).returncode
        == 0
    )
    first.send_signal(fate)
    until(lambda: work.ask("GET", "/v1/system/leader").json["IsSelf"], "a new leader", 30)
    assert work.ask("GET", "/v1/policy/shop/web").json == wants_more
    until(lambda: work.reason("shop:web").startswith("cooling down"))
    assert len(work.ask("GET", "/v1/scale/status").json) == 1
    if fate == signal.SIGSTOP:
        first.send_signal(signal.SIGCONT)
        assert work.ask("DELETE", "/v1/policy/shop", url=first.url).status in (307, 503)
        until(
            lambda: (
                work.ask("GET", "/v1/policies", url=first.url).headers["Location"]
                == f"{second.url}/v1/policies"
            )
        )
    assert work.counts("shop") == [2]


def test_statistics_that_are_all_zero_never_scale_in(tmp_path):
    with closing(Cluster()) as silent, closing(Bench(tmp_path, silent)) as work:
        work.serve(*AUTOSCALE)
        work.submit("shop", web=[2])
        work.ask("POST", "/v1/policy/shop/web", POLICY | {"ScaleInCPUPercentageThreshold": 30})
        work.await_said("publish_allocation_metrics")
        assert work.counts("shop") == [2]


def test_the_example_nomad_job_runs_two_servers_with_one_leader(work):
    source = {
        "JobHCL": (ROOT / "examples/deploy/yurt.nomad.hcl").read_text(),
        "Variables": f'yurt = "{YURT}"',
    }
    work.cluster.api("PUT", "/v1/var/nomad/jobs/autoscaler", {"Items": {"token": "sesame"}})
    work.cluster.api(
        "POST", "/v1/jobs", {"Job": work.cluster.api("POST", "/v1/jobs/parse", source)}
    )

    def leaders():
        urls = [
            f"http://{each['Address']}:{each['Port']}/v1/system/leader"
            for each in work.cluster.api("GET", "/v1/service/yurt")
        ]
        with suppress(OSError):
            return sorted(
                work.cluster.sandbox.call(
                    request, "GET", url, None, {"Authorization": "Bearer sesame"}
                ).json["IsSelf"]
                for url in urls
            )

    until(lambda: leaders() == [False, True])
