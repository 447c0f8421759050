import pytest

from tests.rigs.in_process import yurt_in_process
from tests.rigs.workspace import Result


@pytest.fixture
def work(work):
    work.env["CCACHE_DIR"] = str(work.root / "ccache")
    work.env["GOCACHE"] = str(work.root / "go-cache")
    for name in ("CC", "CFLAGS", "MAKEFLAGS", "RUSTC_WRAPPER", "CARGO_TARGET_DIR"):
        work.env.pop(name, None)
    # Every build is followed by a `show`, and some tests poll with it.
    work.show = lambda: Result(yurt_in_process(work, "show", "--json"))
    return work


@pytest.fixture(params=["cgroups", "sampling"])
def either_way(request, work):
    if request.param == "cgroups":
        request.getfixturevalue("cgroups")
    else:
        work.prefix = request.getfixturevalue("hiding_cgroups")


@pytest.fixture(params=[[], ["--no-intercept"]], ids=["intercepted", "shims"])
def either_catcher(request):
    """The flags that choose each way of catching steps."""
    return request.param
