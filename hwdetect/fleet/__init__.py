"""`fleet`: `inputs` and `ray_cluster` yield reports, `facts` boils each down, and `comparison` finds the odd hosts."""

from typing import Any, NamedTuple


class Report(NamedTuple):
    source: str
    document: Any
    name: str | None = None  # Instead of the host name that it states.


class Problem(NamedTuple):
    """An input or a node that gave no report."""

    source: str
    message: str
