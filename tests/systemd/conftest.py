import subprocess
from contextlib import closing

import pytest

from tests.rigs.needs import IN_SYSTEMD_GUEST
from tests.rigs.units import UnitWorkspace, await_no_scopes


@pytest.fixture(scope="session", autouse=True)
def user_manager():
    """Kept between the logins, since it is slow to start."""
    if not IN_SYSTEMD_GUEST:  # Even if these files are asked for by name.
        pytest.skip("runs only in the guest that tests/test_systemd.py boots")
    subprocess.run(["loginctl", "enable-linger", "tester"], check=True)


@pytest.fixture
def work(tmp_path):
    with closing(UnitWorkspace(tmp_path)) as work:
        yield work
    await_no_scopes()
