"""Other processes that have device nodes open. Other users' and other containers' processes stay hidden."""

import os
from typing import Any


def ask(nodes: list[str]) -> dict[str, Any]:
    import psutil

    holders = []
    for process in psutil.process_iter(["name"]):
        # psutil's own open_files() leaves out device nodes.
        held = sorted(set(nodes) & _open_paths(process.pid)) if process.pid != os.getpid() else []
        if held:
            holders.append({"pid": process.pid, "name": process.info["name"], "nodes": held})
    return {"holders": holders}


def _open_paths(pid: int) -> set[str]:
    paths = set()
    try:
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            try:
                paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
            except FileNotFoundError:  # Closed since the listing.
                continue
    except OSError:
        pass
    return paths
