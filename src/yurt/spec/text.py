"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from msgspec import Struct

from yurt.errors import InputError
from yurt.spec.faults import place
from yurt.spec.units import format_size

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


class TextFile(Struct, frozen=True):
    """A file's text, with its line ends, and what it takes to save it the same way."""

    text: str
    encoding: str
    mark: bytes

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding)


def read_text(path: Path, *, limit: int, fallback: str | None = None) -> TextFile:
    """Read UTF-8, UTF-16 or UTF-32, or else the `fallback` encoding if there is one."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {place(path)}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{place(path)} is larger than the limit of {format_size(limit)}")
    mark, encoding = next(
        ((mark, encoding) for mark, encoding in _MARKS if data.startswith(mark)),
        (b"", _unmarked_encoding(data)),
    )
    data = data[len(mark) :]
    try:
        return TextFile(data.decode(encoding), encoding, mark)
    except UnicodeDecodeError as error:
        if fallback and encoding == "utf-8":
            return TextFile(data.decode(fallback, "replace"), fallback, mark)
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{place(path, line)}: this is not valid {encoding.upper()}; save the file as UTF-8"
        ) from None


def _unmarked_encoding(data: bytes) -> str:
    """Our files start with an ASCII character, so a zero byte beside it means UTF-16."""
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8")
