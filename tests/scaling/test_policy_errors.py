"""A policy that is not understood changes no count, and is reported until it is mended."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from yurt.model.reasons.members import PoolWhy
from yurt.model.scaling import Reading, ScalingPolicy
from yurt.scaling.groups.scaler import Scaler, ScalerOptions
from yurt.scaling.groups.sherpa_policies import policy_from_meta
from yurt.scaling.journal import Journal
from yurt.store.store import Store

ON = {"sherpa_enabled": "true"}
CHECK = {"Provider": "prometheus", "ComparisonOperator": "less-than", "Action": "scale-in"}
BLOCK = {"Max": 50, "Policy": {"check": {"c": {"source": "prometheus", "query": "q"}}}}
BLOCK["Policy"]["check"]["c"]["strategy"] = {"pass-through": {}}


@pytest.mark.parametrize(
    ("meta", "cause"),
    [
        (ON | {"sherpa_max_count": "many"}, "sherpa_max_count: 'many' is not a whole number"),
        (ON | {"sherpa_min_count": "-1"}, "must not be negative"),
        (ON | {"sherpa_max_cuont": "3"}, "did you mean 'sherpa_max_count'"),
        (ON | {"SHERPA_MAX_COUNT": "3"}, "did you mean 'sherpa_max_count'"),
        (ON | {"yurt_target_cpu": "50"}, "did you mean 'yurt_target_cpu_percentage'"),
        (ON | {"sherpa_external_checks": "{"}, "sherpa_external_checks: "),
        (ON | {"sherpa_external_checks": json.dumps({"c": CHECK | {"Value": 1}})}, "'Value'"),
        ({"sherpa_enabled": "yes"}, "must be true or false"),
        ({"sherpa_min_count": "1"}, "sherpa_enabled is missing"),
        ({"yurt_demand_query": "q"}, "sherpa_enabled is missing"),
    ],
)
def test_an_error_in_meta_refuses_the_policy(meta, cause):
    found = policy_from_meta(meta)
    assert (found.policy, len(found.errors)) == (None, 1)
    assert cause in found.errors[0]


def test_meta_that_asks_for_no_scaling_has_no_errors():
    assert [policy_from_meta(meta) for meta in (None, {"owner": "ops"})] == [None, None]
    off = policy_from_meta({"sherpa_enabled": "false", "sherpa_max_count": "many"})
    assert (off.policy.enabled, off.errors) == (False, [])


class OneJob:
    """A dry run over the job `shop`, whose group `web` has 15 allocations."""

    address = ""

    def __init__(self, store, **options):
        self.said, self.version = [], 0
        self.journal = Journal(store.history, "", lambda _: False, self.said.append, lambda _: None)
        options = ScalerOptions(autoscale=True, dry_run=True, **options)
        prometheus = SimpleNamespace(read=lambda _: asyncio.sleep(0, {"q": Reading(3)}))
        self.scaler = Scaler(self, prometheus, self.journal, options, "", "", self.said.append)
        self.scaler.leadership = SimpleNamespace(is_leader=True)

    async def get(self, path):
        return self.job if path == "/v1/job/shop" else None

    async def get_indexed(self, path, index):
        return [self.job], self.version

    def deploy(self, job_meta=None, **group):
        """Gives the group's errors, once it has been judged."""
        self.version += 1
        self.job = {
            "ID": "shop",
            "Type": "service",
            "Status": "running",
            "Stop": False,
            "Meta": job_meta,
            "JobModifyIndex": self.version,
            "TaskGroups": [{"Name": "web", "Count": 15, "Tasks": [{"Name": "t"}], **group}],
        }
        for step in (self.scaler._follow_jobs, self.scaler.report_errors, self.scaler.evaluate):
            asyncio.run(step())
        return "; ".join(self.journal.errors.get("shop:web", ()))


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "state") as store:
        yield store


def test_a_bad_bound_holds_the_count_until_it_is_mended(store):
    shop = OneJob(store, source="meta", reads_blocks=True)
    for _ in range(2):
        assert "2o" in shop.deploy(Meta=ON | {"sherpa_max_count": "2o"}, Scaling=BLOCK)
    status = shop.journal.status("shop:web")
    assert (status.desired, status.reason_kind, len(status.errors)) == (15, PoolWhy.BAD_POLICY, 1)
    assert shop.scaler.policies == {}
    assert sum("error in its policy" in line for line in shop.said) == 1
    assert "policy_error" in [event.kind for event in shop.journal.events("shop:web", 10)]
    assert shop.deploy(Meta=ON | {"sherpa_max_count": "20"}) == ""
    assert shop.scaler.policy_of("shop:web").max == 20
    assert "shop:web: the error in its policy is gone" in shop.said


def test_meta_that_nothing_reads_is_an_error_unless_the_group_has_another_policy(store):
    shop = OneJob(store, reads_blocks=True)
    assert "--policy-engine-nomad-meta-enabled" in shop.deploy(Meta=ON)
    assert shop.deploy(Meta=ON, Scaling=BLOCK) == ""
    assert "otherwise 3, since c 3 asks for 3" in shop.journal.status("shop:web").reason
    shop.scaler.stored.values["shop"] = {"web": ScalingPolicy()}
    assert shop.deploy(Meta=ON) == ""


def test_meta_at_the_wrong_level_is_an_error(store):
    shop = OneJob(store, source="meta")
    assert "meta of the job" in shop.deploy(job_meta=ON)
    assert "meta of the task t" in shop.deploy(Tasks=[{"Name": "t", "Meta": ON}])
    assert shop.deploy(job_meta=ON, Meta={"sherpa_enabled": "false"}) == ""


def test_bounds_that_cross_are_an_error(store):
    assert "minimum (11)" in OneJob(store, source="meta").deploy(
        Meta=ON | {"sherpa_min_count": "11"}
    )
