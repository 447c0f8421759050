"""YAML as a tree that keeps each value as typed, with its place in the file."""

from msgspec import Struct

MAX_JOBS = 250_000


class Node(Struct, gc=False):
    line: int
    start: int  # Offsets into the text, anchor and quotes included.
    end: int


class Scalar(Node):
    text: str
    plain: bool  # False for quoted text, and for a block.
    source: str = ""  # The text as typed, kept only if YAML joined its lines without a `>`.


class Sequence(Node):
    items: list[Node] = []


class Mapping(Node):
    values: dict[str, Node] = {}
    keys: dict[str, Scalar] = {}


def is_empty(node: Node) -> bool:
    return isinstance(node, Scalar) and node.plain and node.text in ("", "~", "null")


def as_scalar(node: Node) -> Scalar:
    if not isinstance(node, Scalar):
        found = "a list" if isinstance(node, Sequence) else "a mapping"
        raise ValueError(f"expected one value, not {found}")
    if "\0" in node.text:
        raise ValueError("a value cannot contain a NUL character")
    return node


def as_mapping(node: Node) -> Mapping:
    if is_empty(node):
        return Mapping(node.line, node.start, node.end)
    if not isinstance(node, Mapping):
        raise ValueError("expected a mapping, with lines like 'key: value'")
    return node


def items_in(node: Node) -> list[Node]:
    """The items of a list, where a single one may stand without the brackets."""
    return node.items if isinstance(node, Sequence) else [node]


def mentions(node: Node, word: str) -> bool:
    """Whether any value at or below `node` contains `word`."""
    if isinstance(node, Sequence):
        return any(mentions(item, word) for item in node.items)
    if isinstance(node, Mapping):
        return any(mentions(value, word) for value in node.values.values())
    return isinstance(node, Scalar) and word in node.text
