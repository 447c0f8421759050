"""Calls to a systemd manager.

They go to the manager's own socket, as systemctl's do. That needs no bus daemon, and none of the
variables that cron, su and sudo leave unset or wrong.
"""

import logging
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jeepney import DBusAddress, HeaderFields, MessageType, Parser, new_method_call

log = logging.getLogger(__name__)

ANSWER_SECONDS = 25.0  # What systemd's own clients allow.
_PAUSE_SECONDS = 60.0  # After no answer, so that a pool does not wait once for each member.
_SERVICE = "org.freedesktop.systemd1"
_MANAGER = DBusAddress("/org/freedesktop/systemd1", _SERVICE, f"{_SERVICE}.Manager")

Properties = dict[str, tuple[str, object]]  # Each value with its D-Bus signature.

_silent_until = 0.0


class SystemdError(Exception):
    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(reason)
        self.name = name  # D-Bus's, if the manager itself refused.


def socket_path() -> str:
    """The system's manager for root, and else the user's own."""
    uid = os.geteuid()
    return f"/run/user/{uid}/systemd/private" if uid else "/run/systemd/private"


@contextmanager
def connected() -> Iterator["Manager"]:
    """All the calls together get ANSWER_SECONDS. Raises SystemdError."""
    global _silent_until
    path, silence = socket_path(), f"systemd did not answer within {ANSWER_SECONDS:g} s"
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
        self._parser, self._serial = Parser(), 0
        self._job_results: dict[str, str] = {}
        channel.settimeout(ANSWER_SECONDS)
        channel.connect(path)
        peer = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        if not struct.unpack("3i", peer)[0]:
            # It would take our process id for that of some other process, and move that one.
            raise SystemdError("systemd runs in another PID namespace")
        # BEGIN goes now, since systemd may overlook a call that it reads along with it.
        uid = str(os.geteuid()).encode().hex()
        channel.sendall(f"\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n".encode())
        received = b""
        while b"\r\n" not in received:
            received += self._receive()
        greeting, _, rest = received.partition(b"\r\n")
        if not greeting.startswith(b"OK"):
            raise SystemdError("systemd refused the connection")
        self._parser.add_data(rest)

    def property_of(self, unit: str, name: str) -> object:
        """A property of a scope or service; None if this version of systemd lacks it."""
        (path,) = self._call(_MANAGER, "GetUnit", "s", unit)
        address = DBusAddress(path, _SERVICE, "org.freedesktop.DBus.Properties")
        interface = f"{_SERVICE}.{unit.rpartition('.')[2].capitalize()}"
        try:
            return self._call(address, "Get", "ss", interface, name)[0][1]
        except SystemdError as error:
            if error.name.endswith(".UnknownProperty"):
                return None
            raise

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
        """Until the next boot."""
        self._call(_MANAGER, "SetUnitProperties", "sba(sv)", unit, True, list(properties.items()))

    def _call(self, address: Any, method: str, signature: str, *arguments: object) -> Any:
        log.debug("calling systemd: %s%s", method, arguments)
        self._serial += 1
        call = new_method_call(address, method, signature, arguments)
        self._channel.sendall(call.serialise(serial=self._serial))
        reply = self._next_message()
        while reply.header.fields.get(HeaderFields.reply_serial) != self._serial:
            reply = self._next_message()
        log.debug("systemd answered %s", reply.body)
        if reply.header.message_type is MessageType.error:
            name = reply.header.fields[HeaderFields.error_name]
            raise SystemdError(f"systemd answered: {reply.body[0] if reply.body else name}", name)
        return reply.body

    def _next_message(self) -> Any:
        while (message := self._parser.get_next_message()) is None:
            self._parser.add_data(self._receive())
        # On this socket the manager sends every signal, with no subscription.
        if message.header.fields.get(HeaderFields.member) == "JobRemoved":
            _, job, _, result = message.body
            self._job_results[job] = result
        return message

    def _receive(self) -> bytes:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._channel.settimeout(left)
        if not (data := self._channel.recv(65536)):
            raise SystemdError("systemd closed the connection")
        return data
