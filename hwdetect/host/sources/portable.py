"""CPU and memory totals from psutil, for systems without /proc."""

from typing import Any


def ask() -> dict[str, Any]:
    import psutil

    return {
        "logical": psutil.cpu_count(),
        "cores": psutil.cpu_count(logical=False),
        "memory_bytes": psutil.virtual_memory().total,
    }
