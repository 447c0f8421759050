"""What yurt makes of the cgroup that it is started in. tests/systemd tries it on the real thing."""

import os
import socket
import tempfile
import threading

import pytest
from jeepney import DBusAddress, HeaderFields, Parser, new_error, new_method_return, new_signal

from yurt.machine import host as machine
from yurt.machine import placement, under_systemd
from yurt.machine.cgroups.base import NoCgroups
from yurt.machine.cgroups.inherited import InheritedLimits, inherited_limits
from yurt.machine.cgroups.mounts import UNIFIED, Hierarchy
from yurt.machine.systemd import manager as systemd
from yurt.machine.systemd.units import Delegation, Unit, is_marked_delegated, unit_of

TERMINAL = "user.slice/user-7.slice/user@7.service/app.slice/vte.scope"
JOB = "a.scope/yurt-0123456789ab/yurt-0123456789ab-1"


@pytest.mark.parametrize(
    ("folder", "name", "manager"),
    [
        (TERMINAL, "vte.scope", 7),
        ("user.slice/user-7.slice/session-2.scope", "session-2.scope", None),
        ("user.slice/user-7.slice/user@7.service/mine", "user@7.service", None),
        ("user.slice/user-7.slice/user@7.service/a.service/b/c", "a.service", 7),
        ("system.slice/_cpu.service", "cpu.service", None),
    ],
)
def test_the_unit_of_a_cgroup(folder, name, manager):
    unit = unit_of(f"/cg/{folder}")
    assert (unit.name, unit.manager) == (name, manager)
    assert unit.folder.endswith(name)


@pytest.mark.parametrize("folder", ["", "/cg", "/cg/docker/abc", "/cg/a.slice/scope"])
def test_a_cgroup_of_no_unit(folder):
    assert unit_of(folder) is None


def test_owning_a_cgroup_of_a_users_manager_is_no_sign_of_delegation(tmp_path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(tmp_path, 7, 7)
        monkeypatch.setattr(os, "geteuid", lambda: 7)
    assert not is_marked_delegated(Unit("vte.scope", str(tmp_path), os.geteuid()))
    assert is_marked_delegated(Unit("a.service", str(tmp_path), None))


@pytest.fixture
def settle(tmp_path, monkeypatch):
    """Settles in a tree of plain files, and says what that came to."""

    def settle(folder, delegation, others=()):
        (own := tmp_path / folder).mkdir(parents=True)
        base = own.parent if own.name == "yurt-callers" else own
        (base / "cgroup.type").touch()
        (base / "cgroup.procs").write_text(" ".join(map(str, [os.getpid(), *others])))
        steps = []
        mounted = {UNIFIED: Hierarchy(str(tmp_path), str(own))}
        monkeypatch.setattr(placement, "hierarchies", lambda: mounted)
        monkeypatch.setattr(under_systemd, "_leave", lambda *_: steps.append("leaves"))
        monkeypatch.setattr(systemd, "delegation_of", lambda _: delegation)
        monkeypatch.setattr(systemd, "settings_of", lambda _: {})
        monkeypatch.setattr(under_systemd, "_lingers", lambda _: True)
        monkeypatch.setattr(
            placement.v2,
            "vacate",
            lambda _, with_others: steps.append("moves all" if with_others else "stays"),
        )
        try:
            placement.settle(tmp_path / "home")
        except NoCgroups:
            return "samples"
        return steps[0]

    monkeypatch.delenv("YURT_SHARE", raising=False)
    return settle


@pytest.mark.parametrize(
    ("folder", "delegation", "others", "result"),
    [
        (TERMINAL, Delegation.NO, [], "leaves"),
        (f"{TERMINAL}/yurt-callers", Delegation.NO, [], "leaves"),
        (TERMINAL, Delegation.YES, [], "stays"),
        (TERMINAL, Delegation.YES, [1], "leaves"),
        ("a.service", Delegation.STOPS_ON_OOM, [], "leaves"),
        ("nomad.slice/task.scope", Delegation.UNKNOWN_UNIT, [1], "stays"),
        ("slurmstepd.scope/job_1", Delegation.YES, [1], "stays"),
        ("slurmstepd.scope/job_1", Delegation.NO, [], "samples"),
        ("yurt-0123456789ab.scope/yurt-callers", Delegation.NO, [], "stays"),
        (JOB, Delegation.NO, [1], "moves all"),
        ("container", None, [1], "stays"),
    ],
)
def test_where_it_settles(settle, folder, delegation, others, result):
    assert settle(folder, delegation, others) == result


def test_inside_a_job_that_has_no_cgroup_it_does_not_leave(settle, monkeypatch):
    monkeypatch.setenv("YURT_SHARE", "job 1 1000000")
    assert settle(TERMINAL, Delegation.NO) == "samples"


def test_on_v1_a_container_that_sees_the_hosts_unit_keeps_its_limits(tmp_path, monkeypatch):
    mounted = {"memory": Hierarchy("/cg", "/cg/system.slice/containerd.service/pod")}
    monkeypatch.setattr(placement, "hierarchies", lambda: mounted)
    assert placement.settle(tmp_path) is None


def test_the_tightest_limits_above_it(tmp_path):
    (own := tmp_path / "a.slice/b.scope").mkdir(parents=True)
    for folder, files in {
        own.parent: {"memory.max": 500, "cpu.max": "150000 100000", "pids.max": 90},
        own: {"memory.max": "max", "cpu.max": "max 100000", "pids.max": 9, "memory.swap.max": 0},
    }.items():
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")
    found = inherited_limits({UNIFIED: Hierarchy(str(tmp_path), str(own))})
    assert found == InheritedLimits(cores=1.5, memory=500, swap=0, pids=9)


def test_a_limit_that_the_new_scope_cannot_have_still_bounds_the_capacity(monkeypatch):
    monkeypatch.setattr(machine, "left_behind", [InheritedLimits(cores=1.0, memory=2**26)])
    usable = machine.usable({})
    assert (usable.cpu, usable.memory) == (1.0, 2**26)


@pytest.fixture
def manager(monkeypatch):
    """A socket where systemd's would be."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/private")
        listener.listen()
        monkeypatch.setattr(systemd, "socket_path", lambda _: f"{folder}/private")
        monkeypatch.setattr(systemd, "_silent_until", 0.0)
        yield listener


def own_unit(tmp_path):
    return Unit("a.scope", str(tmp_path), os.geteuid() or None)


def test_a_manager_that_hangs_is_waited_for_once(manager, monkeypatch, tmp_path):
    monkeypatch.setattr(systemd, "ANSWER_SECONDS", 0.05)
    for _ in range(2):
        with pytest.raises(systemd.SystemdError, match="did not answer"):
            systemd.delegation_of(own_unit(tmp_path))
    manager.setblocking(False)
    manager.accept()[0].close()
    with pytest.raises(BlockingIOError):
        manager.accept()


def test_a_unit_that_the_manager_does_not_know_is_not_systemds(manager, tmp_path):
    def refuse():
        with manager.accept()[0] as peer:
            peer.recv(4096)
            peer.sendall(b"OK 0\r\n")
            (call,) = Parser().feed(peer.recv(4096))
            assert call.header.fields[HeaderFields.member] == "GetUnit"
            peer.sendall(new_error(call, "org.freedesktop.systemd1.NoSuchUnit").serialise(serial=1))

    threading.Thread(target=refuse, daemon=True).start()
    assert systemd.delegation_of(own_unit(tmp_path)) is Delegation.UNKNOWN_UNIT


def test_a_scope_has_started_once_its_own_job_is_removed_among_other_signals(manager):
    def signal(member, signature, *body):
        source = DBusAddress("/org/freedesktop/systemd1", interface="org.freedesktop.systemd1.Manager")  # fmt: skip
        return new_signal(source, member, signature, body).serialise(serial=1)

    def answer():
        with manager.accept()[0] as peer:
            peer.recv(4096)
            peer.sendall(b"OK 0\r\n" + signal("UnitNew", "so", "a.scope", "/unit"))
            (call,) = Parser().feed(peer.recv(4096))
            stream = signal("JobRemoved", "uoss", 1, "/job/1", "other.scope", "done")
            stream += new_method_return(call, "o", ("/job/2",)).serialise(serial=1)
            stream += signal("UnitNew", "so", "JobRemoved.scope", "/unit")
            stream += signal("JobRemoved", "uoss", 2, "/job/2", "a.scope", "failed")
            for start in range(0, len(stream), 7):
                peer.sendall(stream[start : start + 7])

    threading.Thread(target=answer, daemon=True).start()
    with (
        pytest.raises(systemd.SystemdError, match="could not start a"),
        systemd.connected(None) as connection,
    ):
        connection.start_transient("a.scope", {})


def test_a_container_that_sees_the_hosts_path_needs_no_manager(monkeypatch, tmp_path):
    monkeypatch.setattr(systemd, "socket_path", lambda _: "/absent")
    unit = Unit(f"docker-{'ab' * 32}.scope", str(tmp_path), None)
    assert systemd.delegation_of(unit) is Delegation.YES
    with pytest.raises(systemd.SystemdError, match="no systemd manager listens at /absent"):
        systemd.delegation_of(own_unit(tmp_path))
