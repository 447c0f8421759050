"""From YAML text to a document, within limits."""

import sys
from collections.abc import Iterable
from typing import Any

import yaml
from msgspec import Struct

from yurt.base.faults import Faults, Note
from yurt.config.document.nodes import MAX_JOBS, Mapping, Node, Scalar, Sequence, is_empty, items_in

MAX_DEPTH = 50
MAX_ALIASED_VALUES = 2_000_000  # The size of the file bounds those that are written out.

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse_document(text: str, faults: Faults) -> Node | None:
    """The file's one document, or None if it is empty. Raises if the rest cannot be read."""
    builder = _Builder(text, faults)
    try:
        builder.take(iter(_Loader(text).get_event, None))
    except yaml.MarkedYAMLError as error:
        raise faults.fatal(*_explain_syntax(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(0, text.find(chr(int(error.character))))) + 1
        problem = f"the control character U+{error.character:04X} is not allowed; remove it"
        raise faults.fatal(line, problem) from None
    return builder.root


class _Unfinished(Struct):
    """A list or mapping whose end has not come yet."""

    node: Sequence | Mapping
    anchor: str | None
    values_before: int
    depth: int = 1
    key: Node | None = None
    merges: list[Node] = []


class _Builder:
    """Works from parser events, since PyYAML's composer recurses in C without a limit."""

    def __init__(self, text: str, faults: Faults) -> None:
        self.root: Node | None = None
        self._text, self._faults = text, faults
        self._open: list[_Unfinished] = []
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # Each with its values and depth.
        self._values = self._aliased = 0

    def take(self, events: Iterable[Any]) -> None:
        for event in events:
            kind, mark = type(event), event.start_mark
            line, start, end = mark.line + 1, mark.index, event.end_mark.index
            if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org"):
                self._faults.add(line, f"'{tag}' is read as a YAML tag; put the value in quotes")
            if kind is yaml.ScalarEvent:
                self._values += 1
                scalar = Scalar(line, start, end, sys.intern(event.value), not event.style)
                if event.end_mark.line > mark.line and event.style not in ("|", ">"):
                    scalar.source = self._text[start:end]
                self._attach(scalar, event.anchor, 1, 0)
            elif kind is yaml.MappingStartEvent:
                self._begin(Mapping(line, start, end), event.anchor)
            elif kind is yaml.SequenceStartEvent:
                self._begin(Sequence(line, start, end), event.anchor)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                self._end()
            elif kind is yaml.AliasEvent:
                self._repeat(event.anchor, line)

    def _begin(self, node: Sequence | Mapping, anchor: str | None) -> None:
        self._open.append(_Unfinished(node, anchor, self._values))
        self._values += 1
        self._check_depth(node.line, 0)

    def _end(self) -> None:
        done = self._open.pop()
        if isinstance(done.node, Mapping):
            self._merge(done.node, done.merges)
        self._attach(done.node, done.anchor, self._values - done.values_before, done.depth)

    def _repeat(self, anchor: str, line: int) -> None:
        if anchor not in self._anchors:
            raise self._faults.fatal(line, f"no anchor &{anchor} is complete before this alias")
        target, values, depth = self._anchors[anchor]
        self._values, self._aliased = self._values + values, self._aliased + values
        if self._aliased > MAX_ALIASED_VALUES:
            problem = f"more than {MAX_ALIASED_VALUES:,} values once aliases are expanded"
            raise self._faults.fatal(line, problem)
        self._check_depth(line, depth)
        self._attach(target, None, values, depth)

    def _check_depth(self, line: int, depth: int) -> None:
        if len(self._open) + depth > MAX_DEPTH:
            raise self._faults.fatal(line, f"nested deeper than the limit of {MAX_DEPTH} levels")

    def _check_length(self, line: int, entries: int) -> None:
        """Each entry of `jobs` or of a matrix makes a job, and no other list needs more."""
        if entries > MAX_JOBS:
            raise self._faults.fatal(line, f"more jobs or entries than the limit of {MAX_JOBS:,}")

    def _attach(self, node: Node, anchor: str | None, values: int, depth: int) -> None:
        if anchor:
            self._anchors[anchor] = node, values, depth
        if not self._open:
            if self.root is not None and not is_empty(node):
                problem = "a second YAML document; remove the '---' before it"
                raise self._faults.fatal(node.line, problem)
            self.root = self.root if is_empty(node) else node
            return
        parent = self._open[-1]
        if depth >= parent.depth:
            parent.depth = depth + 1
        if isinstance(parent.node, Sequence):
            parent.node.items.append(node)
            self._check_length(node.line, len(parent.node.items))
        elif parent.key is None:
            parent.key = node
        else:
            key, parent.key = parent.key, None
            self._add_entry(parent.node, parent.merges, key, node)
            self._check_length(key.line, len(parent.node.keys))

    def _add_entry(self, mapping: Mapping, merges: list[Node], key: Node, value: Node) -> None:
        if not isinstance(key, Scalar):
            self._faults.add(key.line, "a key must be text; quote a value that starts with {")
        elif key.plain and key.text == "<<":
            merges += items_in(value)
        elif first := mapping.keys.get(key.text):
            problem = f"duplicate key '{key.text}', first on line {first.line}"
            self._faults.add(key.line, f"{problem}; rename or remove one")
        else:
            mapping.keys[key.text] = key
            mapping.values[key.text] = value

    def _merge(self, mapping: Mapping, sources: list[Node]) -> None:
        for source in sources:
            if not isinstance(source, Mapping):
                self._faults.add(mapping.line, "'<<' takes a mapping, or a list of them")
                continue
            for name, value in source.values.items():
                mapping.values.setdefault(name, value)
                mapping.keys.setdefault(name, source.keys[name])


def _explain_syntax(error: yaml.MarkedYAMLError, text: str) -> Note:
    lines = text.splitlines() or [""]
    mark = error.problem_mark or error.context_mark
    number = min(mark.line + 1 if mark else 1, len(lines))
    source, problem = lines[number - 1], error.problem or "cannot be read"
    if "\t" in source[: len(source) - len(source.lstrip())]:
        return number, "a tab in the indentation; YAML allows only spaces"
    if source.startswith("```"):
        problem = "``` belongs to Markdown; remove the line"
    elif "\u00a0" in "".join(lines[max(0, number - 2) : number]):
        problem += "; there is a no-break space here, where YAML needs a plain one"
    elif "${{" in source and "flow" in (error.context or ""):
        problem += "; inside { } or [ ], put a value with ${{ }} in quotes"
    elif problem.startswith("mapping values"):
        problem += "; check the indentation, or quote a value that contains ': '"
    elif error.context and error.context_mark:
        problem += f" {error.context} that starts on line {error.context_mark.line + 1}"
    return number, f"not valid YAML: {problem}"
