import os

import pytest
from hypothesis import HealthCheck, settings

from tests.rigs.needs import IN_SYSTEMD_GUEST, has_cgroups, need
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


def pytest_collection_modifyitems(items):
    """The emulated guests take longest, so they start first."""
    items.sort(key=lambda item: item.path.name not in ("test_cgroup_v2.py", "test_systemd.py"))
