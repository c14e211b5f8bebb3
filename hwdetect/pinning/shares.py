"""The arithmetic of sharing out cores."""

from bisect import bisect_left
from collections.abc import Sequence

from hwdetect.model import Cpu, Ids


class Cores:
    """The allowed CPUs as whole cores, in an order that keeps each L3 group together."""

    def __init__(self, cpu: Cpu) -> None:
        self._core_of = {member: core[0] for core in cpu.core_cpus or () for member in core}
        self._l3_of = {member: group[0] for group in cpu.l3_cpus or () for member in group}

    def of(self, cpus: Sequence[int]) -> list[Ids]:
        """Where siblings are unknown, each CPU counts as a core."""
        cores: dict[int, list[int]] = {}
        for cpu in cpus:
            cores.setdefault(self._core_of.get(cpu, cpu), []).append(cpu)
        return sorted(map(tuple, cores.values()), key=lambda core: (self._l3_of.get(core[0], 0), core))

    def split(self, cpus: Sequence[int], ways: int) -> list[Ids]:
        """All of `cpus` in shares that differ by at most one core. With too few cores, ranks share them."""
        cores = self.of(cpus)
        if len(cores) <= ways:
            return [cores[share * len(cores) // ways] for share in range(ways)]
        groups = [self._l3_of.get(core[0]) for core in cores]
        edges = [end for end in range(1, len(cores)) if groups[end] != groups[end - 1]] + [len(cores)]
        size, spare = divmod(len(cores), ways)
        shares, start = [], 0
        for left in range(ways, 0, -1):
            # A spare core goes where it helps later cuts to fall on the next L3 edge.
            to_edge = edges[bisect_left(edges, start + size)] - start
            extra = spare > 0 and (spare == left or to_edge % size > 0)
            shares.append(tuple(sorted(cpu for core in cores[start : start + size + extra] for cpu in core)))
            start, spare = start + size + extra, spare - extra
        return shares


def in_blocks(weights: Sequence[int], ranks: int) -> list[list[int]]:
    """The positions in `weights` that each rank gets: several each, or one each in proportion to its weight."""
    if ranks <= len(weights):
        return [list(range(r * len(weights) // ranks, (r + 1) * len(weights) // ranks)) for r in range(ranks)]
    counts = [1] * len(weights)
    for _ in range(ranks - len(weights)):
        counts[max(range(len(weights)), key=lambda i: weights[i] / (counts[i] + 1))] += 1
    return [[position] for position, count in enumerate(counts) for _ in range(count)]
