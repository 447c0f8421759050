"""Turns a log into HTML that looks as the output did in a terminal.

Colours are followed, and so are the cursor movements with which progress bars redraw themselves.
The screen is never cleared, since a log is kept for what was there.
"""

import re
from colorsys import rgb_to_yiq
from functools import cache, lru_cache
from itertools import groupby

from markupsafe import Markup, escape
from rich.ansi import AnsiDecoder
from rich.color import Color, ColorSystem
from rich.style import Style

WIDEST = 4096  # A longer line goes on in another row, so that a page can begin or end there.
MOST_PADDING = 200
_TOKEN = re.compile(
    rb"(?P<text>[^\x00-\x08\x0a-\x1f\x7f]{1,1024}[\x80-\xbf]{0,3})"
    rb"|\x1b\[(?P<arguments>[0-?]*)[ -/]*(?P<command>[@-~])"
    rb"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]|.",
    re.DOTALL,
)
_COLOURING = re.compile(rb"\x1b\[([0-9;:]*)m")
_ATTRIBUTES = ("bold", "dim", "italic", "underline", "strike", "reverse")
# The first 16 are a terminal's own choice. These can be read on the log's dark background.
_BASIC = (
    "#5c6370 #f47067 #6bc46d #daaa3f #6cb6ff #dcbdfb #56d4dd #d1d7e0 "
    "#8b949e #ff938a #8ddb8c #eac55f #96d0ff #eedcff #b3f0ff #ffffff"
)


class Row:
    __slots__ = ("ending", "offset", "styles", "text")

    def __init__(self, offset: int) -> None:
        self.offset = offset  # Where in the log the row was begun.
        self.text = ""
        self.styles: list[str] = []  # The classes of each character.
        self.ending = ""

    def write(self, column: int, text: str, style: str) -> None:
        padding = max(0, column - len(self.text))
        self.text = f"{self.text[:column]}{' ' * padding}{text}{self.text[column + len(text) :]}"
        self.styles += [""] * padding
        self.styles[column : column + len(text)] = [style] * len(text)

    def cut(self, column: int) -> None:
        self.text, self.styles = self.text[:column], self.styles[:column]

    def html(self) -> Markup:
        parts, at = [], 0
        for style, same in groupby(self.styles):
            start, at = at, at + len(list(same))
            text = escape(self.text[start:at])
            parts.append(f'<span class="{style}">{text}</span>' if style else text)
        return Markup("".join(parts) + self.ending)


class Screen:
    def __init__(self, offset: int, earlier: bytes = b"") -> None:
        """`earlier` is what came just before that offset, which may have set a colour."""
        self.rows = [Row(offset)]
        self._offset = offset
        self._row = self._column = 0
        self._saved = (0, 0)
        self._style, self._classes = Style.null(), ""
        for match in _COLOURING.finditer(earlier):
            self._style, self._classes = _restyled(self._style, match[1])

    def feed(self, data: bytes, most_rows: int = 2**62) -> int:
        """Return the offset that has been reached."""
        for token in _TOKEN.finditer(data):
            if text := token["text"]:
                if self._column >= WIDEST:
                    self._next_row(self._offset + token.start(), "")
                self._write(text.decode(errors="replace"))
            elif token[0] == b"\n":
                self._next_row(self._offset + token.end(), "\n")
                if len(self.rows) > most_rows:
                    return self._offset + token.end()
            elif command := token["command"]:
                self._obey(command, token["arguments"])
            elif token[0] == b"\r":
                self._column = 0
            elif token[0] == b"\b":
                self._column = max(0, self._column - 1)
            elif token[0] in (b"\x1b7", b"\x1b8"):
                self._obey(b"s" if token[0] == b"\x1b7" else b"u", b"")
        return self._offset + len(data)

    def _write(self, text: str) -> None:
        self.rows[self._row].write(self._column, text, self._classes)
        self._column += len(text)

    def _next_row(self, offset: int, ending: str) -> None:
        if self._row == len(self.rows) - 1:
            self.rows[-1].ending = ending
            self.rows.append(Row(offset))
        self._row, self._column = self._row + 1, 0

    def _obey(self, command: bytes, arguments: bytes) -> None:
        number = int(arguments[:6]) if arguments.isdigit() else 0
        count, row = max(1, number), self.rows[self._row]
        match command:
            case b"m" if not arguments.startswith((b"?", b">")):
                self._style, self._classes = _restyled(self._style, arguments)
            case b"A" | b"F":
                self._move(self._row - count, self._column if command == b"A" else 0)
            case b"B" | b"E":
                self._move(self._row + count, self._column if command == b"B" else 0)
            case b"C" | b"D":
                self._move(self._row, self._column + (count if command == b"C" else -count))
            case b"G":
                self._move(self._row, count - 1)
            case b"K" if number == 1:
                row.write(0, " " * min(self._column + 1, len(row.text)), "")
            case b"K":
                row.cut(0 if number else self._column)
            case b"J" if not number:
                row.cut(self._column)
                del self.rows[self._row + 1 :]
            case b"s":
                self._saved = self._row, self._column
            case b"u":
                self._move(*self._saved)

    def _move(self, row: int, column: int) -> None:
        self._row = min(max(0, row), len(self.rows) - 1)
        self._column = min(max(0, column), max(len(self.rows[self._row].text), MOST_PADDING))


@lru_cache(4096)
def _restyled(style: Style, arguments: bytes) -> tuple[Style, str]:
    """The style after a colouring sequence, and its classes."""
    codes = re.sub(":+", ";", arguments[:100].decode()) or "0"
    decoder = AnsiDecoder()
    decoder.style = style
    decoder.decode_line(f"\x1b[{codes}m")
    style = decoder.style
    classes = [name for name in _ATTRIBUTES if getattr(style, name)]
    colours = (style.bgcolor, style.color) if style.reverse else (style.color, style.bgcolor)
    for layer, colour in zip("fb", colours, strict=True):
        if colour and not colour.is_default:
            classes.append(f"{layer}{colour.downgrade(ColorSystem.EIGHT_BIT).number}")
    return style, " ".join(classes)


@cache
def colour_rules() -> str:
    """A class for each colour, since the pages' security policy allows no style attribute."""
    colours = [*_BASIC.split(), *(Color.from_ansi(n).get_truecolor().hex for n in range(16, 256))]
    rules = (
        f"pre .f{number}{{color:{colour}}}pre .b{number}{{background:{colour}}}"
        for number, colour in enumerate(colours)
    )
    # The default text colour is light, so it gives way on a light background.
    light = (f".b{number}" for number, colour in enumerate(colours) if _is_light(colour))
    return f"{''.join(rules)}pre :where({','.join(light)}){{color:#0f1114}}"


def _is_light(colour: str) -> bool:
    return rgb_to_yiq(*bytes.fromhex(colour[1:]))[0] > 128
