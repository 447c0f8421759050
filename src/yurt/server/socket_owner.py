"""Asks the kernel which user is at the other end of a TCP connection."""

import ipaddress
import struct
from contextlib import suppress
from pathlib import Path

Endpoint = tuple[str, int]

_ALL_USERS_MAPPED = ["0", "0", "4294967295"]


def peer_uid(peer: Endpoint, own: Endpoint, proc: Path = Path("/proc")) -> int | None:
    """The owner of the socket at `peer` that is connected to `own`, or None if that is unknown.

    A peer on another machine, or in another network namespace, is unknown.
    """
    # An IPv6 socket can call an IPv4 address. It is then listed with a mapped address.
    for table, version in (("tcp", 4), ("tcp6", 6)):
        with suppress(OSError, ValueError), open(proc / "net" / table) as lines:
            connection = f" {_spelled(peer, version)} {_spelled(own, version)} "
            for line in lines:
                if connection not in line:
                    continue
                uid, _, inode = map(int, line.split()[7:10])
                # A socket that its process has closed has no inode, and may be listed as root's.
                if inode and not _stands_for_anyone(uid, proc):
                    return uid
    return None


def _spelled(endpoint: Endpoint, version: int) -> str:
    """An endpoint as /proc/net writes it. Raises ValueError if it has no form in that version."""
    address = ipaddress.ip_address(endpoint[0])
    if isinstance(address, ipaddress.IPv4Address):
        address = ipaddress.IPv6Address(f"::ffff:{address}")
    if version == 6:
        packed = address.packed
    elif address.ipv4_mapped:
        packed = address.ipv4_mapped.packed
    else:
        raise ValueError("not an IPv4 address")
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed))
    return f"{words}:{endpoint[1]:04X}"


def _stands_for_anyone(uid: int, proc: Path) -> bool:
    """In a user namespace, every user that it does not map is shown as the overflow user."""
    if uid != int((proc / "sys/kernel/overflowuid").read_text()):
        return False
    return (proc / "self/uid_map").read_text().split() != _ALL_USERS_MAPPED
