"""This module writes extents as a table of operations, which files/model/sizes.h.j2 evaluates."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce

from autotune.errors import Error
from autotune.extent import Atom, Extent

_LARGEST = 2**63 - 1
_OPERATIONS = {"//": "QUOTIENT", "min": "LEAST", "max": "GREATEST"}


class Arithmetic:
    """Each row gives one size, from the rows before it. Equal expressions share a row."""

    def __init__(self, symbols: Sequence[str], derived: Mapping[str, int]) -> None:
        """C reads the `symbols` off the inputs. The `derived` ones are expressions in those."""
        self.rows: dict[tuple[str, int, int], int] = {}
        self._symbols, self._derived, self._known = symbols, derived, dict[int, int]()

    def row(self, extent: int) -> int:
        """Return the number of the row that gives this extent."""
        if extent not in self._known:
            self._known[extent] = self._spelled(extent)
        return self._known[extent]

    def rows_of(self, extents: Iterable[int]) -> list[int]:
        return [*map(self.row, extents)]

    def _spelled(self, extent: int) -> int:
        if not isinstance(extent, Extent):
            if abs(extent) > _LARGEST:
                raise Error(f"a C library cannot hold the size {extent}")
            return self._added("NUMBER", int(extent))
        terms = []
        for atoms, count in extent.terms.items():
            factors = [*map(self._atom, atoms)]
            factors += [self.row(count)] if count != 1 or not atoms else []
            terms.append(reduce(partial(self._added, "PRODUCT"), factors))
        return reduce(partial(self._added, "SUM"), terms)

    def _atom(self, atom: Atom) -> int:
        if atom.text in self._derived:
            return self.row(self._derived[atom.text])
        if not atom.function:
            return self._added("SYMBOL", self._symbols.index(atom.text))
        return self._added(_OPERATIONS[atom.function], *self.rows_of(atom.operands))

    def _added(self, operation: str, a: int, b: int = 0) -> int:
        return self.rows.setdefault((operation, a, b), len(self.rows))
