import os
import textwrap

import pytest
from hypothesis import HealthCheck, settings

import yurt
from tests.rigs.needs import IN_SYSTEMD_GUEST, RUNS_ALL, has_cgroups, need
from tests.rigs.sandbox import Sandbox
from tests.rigs.workspace import Workspace

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# They start and stop units, so they run only in the guest that test_systemd.py boots for them.
collect_ignore = [] if IN_SYSTEMD_GUEST else ["systemd"]


@pytest.fixture
def work(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    workspace.close()


@pytest.fixture
def run(work, monkeypatch):
    """Writes the file, if one is given, and runs it in this process, which is far quicker."""
    for name in os.environ.keys() - work.env.keys():
        monkeypatch.delenv(name)

    def run(text=None, *jobs, vars=None, **options):
        if text:
            work.write(textwrap.dedent(text))
        project = yurt.load(work / "yurt.yaml", vars=vars)
        return yurt.run(project, jobs, state_dir=work.state, capacity_cpu=4, **options)

    return run


@pytest.fixture(scope="session")
def cgroups():
    need(has_cgroups(), "cgroups that this user may write to")


@pytest.fixture
def sandbox():
    sandbox = Sandbox()
    yield sandbox
    sandbox.close()


@pytest.fixture
def hiding_cgroups():
    """A prefix under which a command finds no cgroup to use."""
    if not has_cgroups():
        return []
    need(os.geteuid() == 0, "root, to hide the cgroups")
    return ["unshare", "--mount", "sh", "-ec", 'umount -nlR /sys/fs/cgroup; exec "$@"', "sh"]


# Slow cases that are also tested in another setting. They are left out to keep CI under 30 minutes.
ONLY_WITH_ALL = (
    "test_after_kill_9_the_jobs_die[terminal]",
    "test_after_kill_9_the_jobs_die[root]",
    "test_a_member_has_its_limit_and_outlives_the_unit_that_started_it[terminal]",
    "test_stopping_the_service_that_it_left_ends_its_jobs[in a script]",
    "test_a_crowd_from_two_logins_stays_within_the_capacity_and_all_finish",
    "test_every_pipeline_is_retried_larger[nomad]",
    "test_zookeeper_forms_a_quorum_and_its_leader_comes_back_with_its_data[local]",
    "[nomad-docker-fresh",
    "[nomad-raw_exec-fresh",
    "test_runs[docker]",
    "test_builds_go_on_over_restarts_and_kills_and_only_yurts_own_is_removed[nomad]",
    "test_every_freestyle_build_is_learned_as_too_small[nomad]",
    "test_an_installed_yurt_runs_builds_and_serves[wheel]",
    "test_an_installed_yurt_runs_builds_and_serves[git]",
    "test_a_standby_takes_over_with_every_policy_and_scales_nothing_twice[killed]",
    "test_twenty_at_once_each_have_their_own[docker-entry_point]",
    "test_a_pool_in_an_image[podman]",
    "test_an_update_is_one_at_a_time_and_a_failure_is_rolled_back[nomad]",
    "test_gccs_warnings_appear_once_and_in_colour_and_its_pipe_is_whole[sampling]",
    "test_each_build_gets_its_own_image_and_size[local]",
    "test_a_member_has_its_limit_and_outlives_the_unit_that_started_it[root]",
    "test_the_first_run_and_doctor_have_the_kernels_limits_and_harm_nothing[root]",
    "test_a_running_pool_and_an_unfinished_run_of_the_last_release[nomad]",
    "test_a_slow_page_is_ready_and_live_at_the_address_that_jobs_get[nomad]",
    "test_a_job_starts_when_its_service_is_ready_and_fails_with_it[docker-",
    "test_a_single_job_can_be_typed_to[nomad-exec]",
    "test_postgresql[nomad-plain]",
    "test_runs_and_jobs_are_filtered_by_keyboard_in_the_readers_zone[nomad]",
)
# The emulated guests take longest. Beside them run the suites that mostly wait.
FIRST = (
    "tests/test_systemd.py",
    "tests/test_cgroup_v2.py",
    "tests/builds/test_aarch64.py",
    "tests/pools/",
    "tests/scaling/",
    "tests/server/",
)


def pytest_collection_modifyitems(config, items):
    if not RUNS_ALL:
        left_out = [item for item in items if any(each in item.name for each in ONLY_WITH_ALL)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: [not item.nodeid.startswith(each) for each in FIRST])
