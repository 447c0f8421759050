"""Reads and writes another process's memory."""

import ctypes
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

_CHUNK = 4096
_POINTER_SIZE = 8
_read_remote = ctypes.PyDLL(None).process_vm_readv  # Too quick to be worth freeing the GIL.
_IOVECS = (ctypes.c_char_p, ctypes.c_ulong)  # An array, and its length.
_read_remote.argtypes = (ctypes.c_int, *_IOVECS, *_IOVECS, ctypes.c_ulong)


def string_at(thread: int, address: int) -> str:
    """Read a path in one call to the kernel, since every `execve` of a build waits for this."""
    buffer = ctypes.create_string_buffer(_CHUNK)
    local = struct.pack("QQ", ctypes.addressof(buffer), _CHUNK)
    # Ask in two parts, since the page after the string's may not be mapped.
    first = _CHUNK - address % _CHUNK
    remote = struct.pack("4Q", address, first, (address + first) % 2**64, _CHUNK - first)
    if _read_remote(thread, local, 1, remote, 2, 0) > 0:
        return os.fsdecode(buffer.value)
    with Memory(thread) as memory:  # A container's profile may forbid that call.
        return memory.string(address)


class Memory:
    """The process must be held still meanwhile. Every method may raise OSError."""

    def __init__(self, thread: int, mode: int = os.O_RDONLY) -> None:
        self._file = os.open(f"/proc/{thread}/mem", mode)
        self._chunks: dict[int, bytes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)

    def word(self, address: int) -> int:
        chunk, start = self._chunk_at(address)
        return int.from_bytes(chunk[start : start + _POINTER_SIZE], "little")

    def string(self, address: int) -> str:
        text = b""
        while True:
            chunk, start = self._chunk_at(address)
            if (end := chunk.find(0, start)) >= 0:
                return os.fsdecode(text + chunk[start:end])
            text, address = text + chunk[start:], address + _CHUNK - start

    def strings(self, address: int) -> list[str]:
        """The strings of a null-ended array. Like Linux, take a null array as an empty one."""
        found = []
        while address and (pointer := self.word(address)):
            found.append(self.string(pointer))
            address += _POINTER_SIZE
        return found

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._file, data, address) < len(data):
            raise OSError("its stack is too small")

    def _chunk_at(self, address: int) -> tuple[bytes, int]:
        start = address % _CHUNK
        if (base := address - start) not in self._chunks:
            chunk = os.pread(self._file, _CHUNK, base) if base < 1 << 63 else b""
            if len(chunk) < _CHUNK:
                raise OSError("no such memory")
            self._chunks[base] = chunk
        return self._chunks[base], start


class Environment(Mapping[str, str]):
    """The environment of a waiting call, read on first use, since most tools need none."""

    def __init__(self, memory: Memory, address: int) -> None:
        self._memory, self._address = memory, address

    @cached_property
    def _variables(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self._memory.strings(self._address))

    def __getitem__(self, name: str) -> str:
        return self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)


def lay_out(top: int, *arrays: Sequence[str]) -> tuple[int, bytes, list[int]]:
    """Place arrays of strings below `top`. Return their start, bytes and addresses."""
    encoded = [[os.fsencode(string) + b"\0" for string in array] for array in arrays]
    text = b"".join(string for array in encoded for string in array)
    table_size = _POINTER_SIZE * sum(len(array) + 1 for array in arrays)
    start = (top - table_size - len(text)) & ~15
    pointers: list[int] = []
    addresses, position = [], start + table_size
    for array in encoded:
        addresses.append(start + _POINTER_SIZE * len(pointers))
        for string in array:
            pointers.append(position)
            position += len(string)
        pointers.append(0)
    return start, struct.pack(f"{len(pointers)}Q", *pointers) + text, addresses
