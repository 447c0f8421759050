"""Calls to a systemd manager: questions about a unit, and requests for a delegated scope.

Calls go to the manager's own socket, as systemctl's do. That needs no bus daemon, and none of the
variables that cron, su and sudo leave unset or wrong. Only a normal user's questions to the
system's manager go through the system bus, since that manager's socket is for root alone.
"""

import logging
import os
import pwd
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jeepney import DBusAddress, HeaderFields, Message, MessageType, new_method_call
from jeepney.low_level import calc_msg_size

from yurt.machine.cgroups.inherited import InheritedLimits
from yurt.machine.systemd.units import INFINITY, Delegation, Unit, UnitSettings, is_marked_delegated

log = logging.getLogger(__name__)

ANSWER_SECONDS = 25.0  # What systemd's own clients allow.
_PAUSE_SECONDS = 60.0  # After no answer, so that a pool does not wait once for each member.
_HEADER_BYTES = 16  # The fixed start of a message, which gives its size.
_SERVICE = "org.freedesktop.systemd1"
_LOGIND = "org.freedesktop.login1"
_MANAGER = DBusAddress("/org/freedesktop/systemd1", _SERVICE, f"{_SERVICE}.Manager")
_BUS = DBusAddress("/org/freedesktop/DBus", "org.freedesktop.DBus", "org.freedesktop.DBus")
_SYSTEM_BUS = "/run/dbus/system_bus_socket"

Properties = dict[str, tuple[str, object]]  # Each value with its D-Bus signature.

_silent_until = 0.0


class SystemdError(Exception):
    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(reason)
        self.name = name  # The error's name in D-Bus, if the manager itself refused.


def own_manager() -> int | None:
    """The uid of the manager that gives this process scopes; None for the system's."""
    return os.geteuid() or None


def socket_path(manager: int | None) -> str:
    if manager is not None:
        return f"/run/user/{manager}/systemd/private"
    return _SYSTEM_BUS if os.geteuid() else "/run/systemd/private"


@contextmanager
def connected(manager: int | None) -> Iterator["Manager"]:
    """All the calls together get ANSWER_SECONDS. Raises SystemdError."""
    global _silent_until
    path, silence = socket_path(manager), f"systemd did not answer within {ANSWER_SECONDS:g} s"
    if time.monotonic() < _silent_until:
        raise SystemdError(silence)
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            yield Manager(channel, path)
    except (FileNotFoundError, ConnectionRefusedError):
        raise SystemdError(f"no systemd manager listens at {path}") from None
    except TimeoutError:
        _silent_until = time.monotonic() + _PAUSE_SECONDS
        raise SystemdError(silence) from None
    except OSError as error:
        raise SystemdError(f"{path}: {error.strerror}") from None


class Manager:
    def __init__(self, channel: socket.socket, path: str) -> None:
        self._channel, self._deadline = channel, time.monotonic() + ANSWER_SECONDS
        self._received, self._serial = b"", 0
        self._job_results: dict[str, str] = {}
        channel.settimeout(ANSWER_SECONDS)
        channel.connect(path)
        peer = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        if not struct.unpack("3i", peer)[0]:
            # The manager would take our process id for some other process's, and move that one.
            raise SystemdError("systemd runs in another PID namespace")
        # BEGIN goes now, since systemd may overlook a call that it reads along with it.
        uid = str(os.geteuid()).encode().hex()
        channel.sendall(f"\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n".encode())
        while b"\r\n" not in self._received:
            self._receive()
        greeting, _, self._received = self._received.partition(b"\r\n")
        if not greeting.startswith(b"OK"):
            raise SystemdError("systemd refused the connection")
        if path == _SYSTEM_BUS:
            self._call(_BUS, "Hello", "")

    def property_of(self, unit: str, name: str) -> object:
        """A property of a scope or service; None if this version of systemd lacks it."""
        address, interface = self._properties(unit)
        try:
            return self._call(address, "Get", "ss", interface, name)[0][1]
        except SystemdError as error:
            if error.name.endswith(".UnknownProperty"):
                return None
            raise

    def settings_of(self, unit: str) -> dict[str, Any]:
        """All the properties that a scope, service or slice has by its type."""
        address, interface = self._properties(unit)
        (properties,) = self._call(address, "GetAll", "s", interface)
        return {name: value for name, (_, value) in properties.items()}

    def login_settings(self) -> dict[str, Any]:
        """Those of systemd-logind, which only the system bus leads to."""
        address = DBusAddress("/org/freedesktop/login1", _LOGIND, "org.freedesktop.DBus.Properties")
        (properties,) = self._call(address, "GetAll", "s", f"{_LOGIND}.Manager")
        return {name: value for name, (_, value) in properties.items()}

    def _properties(self, unit: str) -> tuple[Any, str]:
        (path,) = self._call(_MANAGER, "GetUnit", "s", unit)
        address = DBusAddress(path, _SERVICE, "org.freedesktop.DBus.Properties")
        return address, f"{_SERVICE}.{unit.rpartition('.')[2].capitalize()}"

    def start_transient(self, unit: str, properties: Properties) -> None:
        """Return once the unit has started."""
        arguments: tuple[object, ...] = (unit, "fail", list(properties.items()), [])
        (job,) = self._call(_MANAGER, "StartTransientUnit", "ssa(sv)a(sa(sv))", *arguments)
        while job not in self._job_results:
            self._next_message()
        log.debug("systemd's job for %s ended as %s", unit, self._job_results[job])
        if self._job_results[job] != "done":
            raise SystemdError(f"systemd could not start {unit}")

    def set_properties(self, unit: str, properties: Properties) -> None:
        """Change a unit's properties until the next boot."""
        self._call(_MANAGER, "SetUnitProperties", "sba(sv)", unit, True, list(properties.items()))

    def _call(self, address: Any, method: str, signature: str, *arguments: object) -> Any:
        log.debug("calling systemd: %s%s", method, arguments)
        self._serial += 1
        call = new_method_call(address, method, signature or None, arguments)
        self._channel.sendall(call.serialise(serial=self._serial))
        reply = self._next_message()
        while reply.header.fields.get(HeaderFields.reply_serial) != self._serial:
            reply = self._next_message()
        # A service's settings include the values of its environment.
        log.debug("systemd answered %s", "with the settings" if method == "GetAll" else reply.body)
        if reply.header.message_type is MessageType.error:
            name = reply.header.fields[HeaderFields.error_name]
            raise SystemdError(f"systemd answered: {reply.body[0] if reply.body else name}", name)
        return reply.body

    def _next_message(self) -> Any:
        # On this socket the manager sends every signal, unasked, and most are slow to parse.
        while (raw := self._next_raw())[1] == MessageType.signal.value and b"JobRemoved" not in raw:
            pass
        message = Message.from_buffer(raw)
        if message.header.fields.get(HeaderFields.member) == "JobRemoved":
            _, job, _, result = message.body
            self._job_results[job] = result
        return message

    def _next_raw(self) -> bytes:
        while len(self._received) < _HEADER_BYTES:
            self._receive()
        size = calc_msg_size(self._received)
        while len(self._received) < size:
            self._receive()
        raw, self._received = self._received[:size], self._received[size:]
        return raw

    def _receive(self) -> None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._channel.settimeout(left)
        if not (data := self._channel.recv(65536)):
            raise SystemdError("systemd closed the connection")
        self._received += data


def delegation_of(unit: Unit) -> Delegation:
    """Ask the manager, or go by the cgroup's mark. Raises SystemdError if neither tells."""
    is_marked = is_marked_delegated(unit)
    if unit.manager != own_manager():
        return Delegation.YES if is_marked else Delegation.NO
    try:
        with connected(unit.manager) as manager:
            if not manager.property_of(unit.name, "Delegate"):
                return Delegation.NO
            goes_on = manager.property_of(unit.name, "OOMPolicy") in ("continue", None)
            return Delegation.YES if goes_on else Delegation.STOPS_ON_OOM
    except SystemdError as error:
        if error.name.endswith(".NoSuchUnit"):
            return Delegation.UNKNOWN_UNIT
        if is_marked:
            return Delegation.YES
        raise


def settings_of(unit: Unit) -> UnitSettings:
    """The unit's properties. Raises SystemdError."""
    try:
        with connected(unit.manager) as manager:
            return manager.settings_of(unit.name)
    except SystemdError as error:
        if error.name.endswith(".NoSuchUnit"):  # A container may see its host's units in the path.
            return {}
        raise


def kills_at_logout(uid: int) -> bool:
    """Whether logind ends what is left of this user's session. False if it cannot be asked."""
    with suppress(SystemdError, KeyError), connected(None) as manager:
        settings, name = manager.login_settings(), pwd.getpwuid(uid).pw_name
        if name in settings["KillExcludeUsers"]:
            return False
        only = settings["KillOnlyUsers"]
        return name in only if only else bool(settings["KillUserProcesses"])
    return False


def start_scope(
    name: str, description: str, pid: int, limits: InheritedLimits, *, in_slice: str | None
) -> None:
    """Move one process into a new scope, under the limits that it had. Raises SystemdError."""
    properties: Properties = {
        "Description": ("s", description),
        "PIDs": ("au", [pid]),
        "Delegate": ("b", True),  # Delegation also makes OOMPolicy "continue".
        "CollectMode": ("s", "inactive-or-failed"),
        # Always given, since the manager's default would add a limit.
        "TasksMax": ("t", limits.pids or INFINITY),
    }
    optional = {
        "MemoryMax": limits.memory,
        "MemoryHigh": limits.memory_high,
        "MemorySwapMax": limits.swap,
        "CPUQuotaPerSecUSec": None if limits.cores is None else round(limits.cores * 1e6),
    }
    properties |= {key: ("t", value) for key, value in optional.items() if value is not None}
    if in_slice:
        properties["Slice"] = ("s", in_slice)
    cpus = os.sched_getaffinity(0)
    with connected(own_manager()) as manager:
        manager.start_transient(name, properties)
    with suppress(OSError):  # A move between cpusets resets the affinity.
        os.sched_setaffinity(pid, cpus)
    log.debug("process %d is now in %s", pid, name)


def limit_slice(name: str, memory: int) -> None:
    """Set the slice's memory limit. Raises SystemdError."""
    with connected(own_manager()) as manager:
        manager.set_properties(name, {"MemoryMax": ("t", memory)})
