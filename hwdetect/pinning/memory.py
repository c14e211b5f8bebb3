"""Which memory goes with a set of CPUs."""

from typing import NamedTuple

from hwdetect.model import Ids, Machine

POLICIES = ("auto", "preferred", "bind", "interleave", "host", "none")


class MemoryPolicy(NamedTuple):
    policy: str = "none"
    nodes: Ids = ()


class MemoryChooser:
    def __init__(self, machine: Machine, choice: str) -> None:
        self._choice = choice
        self._nodes = {node.id: node for node in machine.numa}
        self._column = {node.id: column for column, node in enumerate(machine.numa)}
        allowed = machine.memory.allowed_nodes
        self._usable = [
            node.id
            for node in machine.numa
            if node.kind == "host" and node.memory_bytes != 0 and (allowed is None or node.id in allowed)
        ]
        # There, binding forfeits the other socket's memory, and early CPU binding does most of the good.
        self._has_device_memory = any(node.kind == "device" for node in machine.numa)

    def for_nodes(self, cpu_nodes: set[int | None]) -> MemoryPolicy:
        if self._choice == "none" or (self._choice == "auto" and (len(cpu_nodes) != 1 or self._has_device_memory)):
            return MemoryPolicy()
        if self._choice == "host":
            return MemoryPolicy("bind", tuple(self._usable)) if self._usable else MemoryPolicy()
        nodes = {self._nearest(node) for node in cpu_nodes}
        if None in nodes or not nodes:
            return MemoryPolicy()
        policy = "preferred" if self._choice == "auto" else self._choice
        return MemoryPolicy(policy, tuple(sorted(node for node in nodes if node is not None)))

    def _nearest(self, node: int | None) -> int | None:
        """The node itself, unless it has no memory that this job may use."""
        if node is None or node in self._usable:
            return node
        if len(self._usable) == 1:
            return self._usable[0]
        distances = self._nodes[node].distances
        return min(self._usable, key=lambda other: distances[self._column[other]], default=None) if distances else None
