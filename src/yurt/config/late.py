"""Tells which matrices are late: those over files that a needed job makes."""

import itertools
from collections.abc import Iterator

from yurt.config.document.kinds import TEXT, Scope, ValueKind, list_of
from yurt.config.document.nodes import Mapping, Node, Sequence, items_in, mentions
from yurt.config.keys.matrix import Axis, Matrix
from yurt.config.keys.patterns import OUTPUTS, without_exclusions
from yurt.files.globs import alternatives, may_be_same

MOST_COMBINATIONS = 1000
_NEEDS = list_of(TEXT)


class Lateness:
    """Reads needs and outputs before there are jobs, with each glob standing for its own values.

    Faults are ignored here, and reported when the job itself is read.
    """

    def __init__(
        self, scope: Scope, nodes: dict[str, Mapping], matrices: dict[str, Matrix]
    ) -> None:
        self._scope, self._nodes, self._matrices = scope, nodes, matrices

    def is_late(self, family: str) -> bool:
        axes = self._matrices[family].axes.values()
        if any(axis.late for axis in axes):
            return True
        patterns = [pattern for axis in axes if axis.late is None for pattern in axis.patterns]
        return bool(patterns) and any(
            _may_meet(pattern.split("/"), output.split("/"))
            for made in self._outputs_before(family)
            for output in alternatives(made)
            for written in patterns
            for pattern in alternatives(written)
        )

    def needed_families(self, family: str, key: str = "needs") -> list[str]:
        """The families of needs that use `${{ matrix.* }}`, whose jobs are not known yet."""
        node = self._nodes[family].values.get(key)
        items = items_in(node) if node else []
        varying = Sequence(0, 0, 0, [item for item in items if mentions(item, "matrix.")])
        found = (self._family_of(need) for need in self._read(family, _NEEDS, varying))
        return [need for need in dict.fromkeys(found) if need in self._nodes and need != family]

    def _outputs_before(self, family: str) -> Iterator[str]:
        # Skip needs that use `${{ matrix.* }}`: they cannot be resolved before this is expanded.
        node = self._nodes[family].values.get("needs")
        unvisited = list(self._scope.afresh().read(_NEEDS, node, "") or ()) if node else []
        seen = {family}
        while unvisited:
            if (need := self._family_of(unvisited.pop())) in self._nodes and need not in seen:
                seen.add(need)
                values = self._nodes[need].values
                yield from without_exclusions(self._read(need, OUTPUTS, values.get("outputs")))
                unvisited += self._read(need, _NEEDS, values.get("needs"))

    def _read(self, family: str, kind: ValueKind, node: Node | None) -> list[str]:
        if node is None:
            return []
        combinations: list[dict[str, str]] = [{}]
        if (matrix := self._matrices.get(family)) and mentions(node, "matrix."):
            choices = map(_stand_ins, matrix.axes.values())
            product = itertools.islice(itertools.product(*choices), MOST_COMBINATIONS)
            combinations = [dict(zip(matrix.axes, values, strict=True)) for values in product]
            combinations += matrix.include
        found = (self._scope.afresh(values).read(kind, node, "") or () for values in combinations)
        return list(dict.fromkeys(itertools.chain.from_iterable(found)))

    def _family_of(self, name: str) -> str:
        """The family that a name typed under `needs` belongs to."""
        return name if name in self._nodes else name.partition("[")[0]


def _stand_ins(axis: Axis) -> tuple[str, ...]:
    """An axis's values, or patterns for those that will come from files."""
    if axis.is_glob:
        return axis.patterns
    return ("*",) if axis.patterns else axis.values


def _may_meet(pattern: list[str], output: list[str]) -> bool:
    """Whether the pattern can match the output or a path in it. A leading ** does not count."""
    for index, part in enumerate(output):
        if index == len(pattern):
            return False
        if "**" in (pattern[index], part):
            return index > 0 or part == pattern[index]
        if not may_be_same(pattern[index], part):
            return False
    return True
