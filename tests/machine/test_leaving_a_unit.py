"""When yurt may leave its systemd unit, and for which slice. tests/systemd tries the real thing."""

import pytest

from yurt.base.units import MIB
from yurt.machine import host as machine
from yurt.machine.cgroups.base import NoCgroups
from yurt.machine.cgroups.inherited import is_limit_group, memory_limits
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy
from yurt.machine.systemd.units import INFINITY, slice_for_scope, unit_of

SERVICE = "ci.slice/ci-fast.slice/a.service"
SESSION = "user.slice/user-7.slice/session-2.scope"
USER_SERVICE = "user.slice/user-7.slice/user@7.service/app.slice/a.service"
UNSET = {
    "DevicePolicy": "auto",
    "IPAddressDeny": [],
    "RestrictNetworkInterfaces": (False, []),
    "MemoryMax": INFINITY,
}
NO_NETWORK = {"IPAddressDeny": [(2, bytes(4), 0)]}


def destination(folder, uid, settings, *, lingers=True):
    def settings_of(unit):
        return UNSET | settings.get(unit.name, {})

    return slice_for_scope(unit_of(f"/cg/{folder}"), uid, settings_of, lingers=lingers)


@pytest.mark.parametrize(("folder", "uid"), [(SERVICE, 0), (SERVICE, 7), (USER_SERVICE, 7)])
@pytest.mark.parametrize(
    "limit",
    [
        NO_NETWORK,
        {"DevicePolicy": "closed"},
        {"IOWriteBandwidthMax": [("/dev/sda", 1000)]},
        {"RestrictNetworkInterfaces": (True, ["lo"])},
    ],
)
def test_it_stays_in_a_unit_whose_limit_no_scope_can_have(folder, uid, limit):
    with pytest.raises(NoCgroups, match=f"would escape {next(iter(limit))} of a.service"):
        destination(folder, uid, {"a.service": limit})


@pytest.mark.parametrize(
    ("folder", "uid", "settings", "result"),
    [
        (SERVICE, 0, {}, None),
        (SERVICE, 0, {"a.service": {"MemoryMax": 1}}, None),
        (SERVICE, 0, {"ci.slice": NO_NETWORK}, "ci.slice"),
        (SERVICE, 0, {"ci.slice": NO_NETWORK, "ci-fast.slice": {"MemoryMax": 1}}, "ci-fast.slice"),
        (USER_SERVICE, 7, {"app.slice": NO_NETWORK}, "app.slice"),
        (SESSION, 7, {"user-7.slice": NO_NETWORK}, None),
        (SESSION, 0, {"user-7.slice": NO_NETWORK}, "user-7.slice"),
    ],
)
def test_the_scope_is_in_the_innermost_slice_that_has_a_limit(folder, uid, settings, result):
    assert destination(folder, uid, settings) == result


@pytest.mark.parametrize(
    ("folder", "uid", "name"), [(SERVICE, 7, "ci.slice"), (USER_SERVICE, 0, "user@7.service")]
)
def test_it_stays_under_a_limit_that_its_own_manager_is_outside_of(folder, uid, name):
    with pytest.raises(NoCgroups, match=f"IPAddressDeny of {name}"):
        destination(folder, uid, {name: NO_NETWORK})


def test_it_takes_no_scope_that_an_unrelated_logout_would_end():
    for folder, uid in ((SERVICE, 0), (SESSION, 7), (USER_SERVICE, 7)):
        assert destination(folder, uid, {}, lingers=False) is None
    for folder, uid in ((SERVICE, 7), (SESSION, 8)):
        assert destination(folder, uid, {}, lingers=True) is None
        with pytest.raises(NoCgroups, match="only while they are logged in"):
            destination(folder, uid, {}, lingers=False)


def test_memory_high_at_any_ancestor_bounds_the_capacity_with_room_for_yurt(tmp_path):
    (own := tmp_path / "auto/b.scope").mkdir(parents=True)
    (own.parent / "memory.high").write_text(f"{200 * MIB}\n")
    (own.parent / "memory.max").write_text(f"{300 * MIB}\n")
    mounted = {UNIFIED: Hierarchy(str(tmp_path), str(own))}
    assert machine.usable(mounted).memory == 150 * MIB
    assert memory_limits(mounted) == {str(own.parent): 200 * MIB}


def test_the_shared_limit_of_auto_jobs_is_known_in_any_slice():
    assert is_limit_group("/cg/yurt_auto_0123456789ab")
    assert is_limit_group("/cg/ci.slice/ci-yurt_auto_0123456789ab.slice")
    assert not is_limit_group("/cg/ci.slice")
