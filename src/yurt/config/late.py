"""Tells which matrices are late: those over files that a needed job makes."""

import itertools
from collections.abc import Iterator
from fnmatch import fnmatchcase

from yurt.config.document.kinds import TEXT, Kind, Scope, list_of
from yurt.config.document.nodes import Mapping, Node, Sequence, mentions
from yurt.config.keys.matrix import Matrix
from yurt.config.keys.patterns import OUTPUTS
from yurt.files.globs import WILDCARD, alternatives

MOST_COMBINATIONS = 1000
_NEEDS = list_of(TEXT)


class Lateness:
    """Reads needs and outputs before there are jobs: a glob stands for its own values.

    Their faults are left for the reading of the job itself.
    """

    def __init__(
        self, scope: Scope, nodes: dict[str, Mapping], matrices: dict[str, Matrix]
    ) -> None:
        self._scope, self._nodes, self._matrices = scope, nodes, matrices

    def is_late(self, family: str) -> bool:
        axes = self._matrices[family].axes.values()
        if any(axis.late for axis in axes):
            return True
        patterns = [each for axis in axes if axis.late is None for each in axis.patterns]
        return bool(patterns) and any(
            _may_meet(pattern.split("/"), output.split("/"))
            for made in self._outputs_before(family)
            for output in alternatives(made)
            for written in patterns
            for pattern in alternatives(written)
        )

    def needed_families(self, family: str, key: str = "needs") -> list[str]:
        """Of the needs that mention its matrix, and so cannot be named before it is matched."""
        node = self._nodes[family].values.get(key)
        items = node.items if isinstance(node, Sequence) else [node] if node else []
        varying = Sequence(0, 0, 0, [item for item in items if mentions(item, "matrix.")])
        found = (self._family_of(need) for need in self._read(family, _NEEDS, varying))
        return [each for each in dict.fromkeys(found) if each in self._nodes and each != family]

    def _outputs_before(self, family: str) -> Iterator[str]:
        # A job that names one job of a matrix for each of its own must know its own from the start.
        node = self._nodes[family].values.get("needs")
        unvisited = list(self._scope.afresh(None).read(_NEEDS, node, "") or ()) if node else []
        seen = {family}
        while unvisited:
            if (need := self._family_of(unvisited.pop())) in self._nodes and need not in seen:
                seen.add(need)
                values = self._nodes[need].values
                yield from self._read(need, OUTPUTS, values.get("outputs"))
                unvisited += self._read(need, _NEEDS, values.get("needs"))

    def _read(self, family: str, kind: Kind, node: Node | None) -> list[str]:
        if node is None:
            return []
        combinations: list[dict[str, str]] = [{}]
        if (matrix := self._matrices.get(family)) and mentions(node, "matrix."):
            choices = (
                axis.patterns if axis.is_glob else ("*",) if axis.patterns else axis.values
                for axis in matrix.axes.values()
            )
            product = itertools.islice(itertools.product(*choices), MOST_COMBINATIONS)
            combinations = [dict(zip(matrix.axes, each, strict=True)) for each in product]
            combinations += matrix.include
        found = (self._scope.afresh(each).read(kind, node, "") or () for each in combinations)
        return list(dict.fromkeys(itertools.chain.from_iterable(found)))

    def _family_of(self, name: str) -> str:
        return name if name in self._nodes else name.partition("[")[0]


def _may_meet(pattern: list[str], output: list[str]) -> bool:
    """Whether it can match the output or something in it. A leading ** is after no job's files."""
    for index, part in enumerate(output):
        if index == len(pattern):
            return False
        if "**" in (pattern[index], part):
            return index > 0 or part == pattern[index]
        if not _may_be_same(pattern[index], part):
            return False
    return True


def _may_be_same(one: str, other: str) -> bool:
    if not (WILDCARD.search(one) and WILDCARD.search(other)):
        return one == other or fnmatchcase(one, other) or fnmatchcase(other, one)
    pieces = [WILDCARD.split(each.replace("]", "*")) for each in (one, other)]
    starts, ends = (sorted((each[index] for each in pieces), key=len) for index in (0, -1))
    return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])
