"""TPU slices, generated from each generation's rule."""

from math import prod
from typing import Any, NamedTuple

from hwdetect.registry import data

Shape = tuple[int, ...]
CUBE_SIDE, LONGEST_SIDE = 4, 256


def parse_shape(text: str) -> Shape:
    return tuple(int(side) for side in text.split("x"))


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


class Generation(NamedTuple):
    names: list[str]  # Google's spelling first.
    model: str
    default: int
    shapes: list[str]
    machines: list[dict[str, Any]]  # One without `smallest` is a whole slice on its own.
    chip_names: list[str] = []  # Known only where names count chips.
    cubes: int = 0
    any_order: bool = False
    schedulable: int | None = None

    def shapes_of(self, chips: int) -> list[Shape]:
        """Every shape with this many chips, the most cube-like first."""
        found = [shape for shape in map(parse_shape, self.shapes) if prod(shape) == chips]
        cubes, rest = divmod(chips, CUBE_SIDE**3)
        if not rest and cubes <= self.cubes:
            factors = [n for n in range(1, LONGEST_SIDE // CUBE_SIDE + 1) if cubes % n == 0]
            triples = [(a, b, cubes // a // b) for a in factors for b in factors if cubes % (a * b) == 0]
            found += [(4 * a, 4 * b, 4 * c) for a, b, c in triples if a <= b <= c and c in factors]
        return sorted(found, key=lambda shape: (sum(shape), max(shape)))

    def allows(self, shape: Shape) -> bool:
        reorder = self.any_order and all(side % CUBE_SIDE == 0 for side in shape)
        return (tuple(sorted(shape)) if reorder else shape) in self.shapes_of(prod(shape))

    def counts(self) -> list[int]:
        small = [prod(parse_shape(shape)) for shape in self.shapes]
        return small + [chips for n in range(1, self.cubes + 1) if self.shapes_of(chips := n * CUBE_SIDE**3)]

    def machines_for(self, chips: int) -> list[dict[str, Any]]:
        """The default first."""
        return [m for m in self.machines if (chips >= m["smallest"] if "smallest" in m else chips == m["chips"])]


def generations() -> list[Generation]:
    return [Generation(**row) for row in data("cloud")["tpus"]]


def generation_named(name: str, naming: str = "cloud") -> Generation | None:
    return next((g for g in generations() if name in g.names or (naming == "chips" and name in g.chip_names)), None)
