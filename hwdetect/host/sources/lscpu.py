"""lscpu knows the names of Arm cores, and some topology where sysfs has none."""

import os
import subprocess
from typing import Any

SECONDS = 5


def ask() -> dict[str, Any] | None:
    try:
        summary, table = _run(), _run("--parse=CPU,CORE,SOCKET")
    except FileNotFoundError:
        return None
    return {"summary": summary, "table": table}


def _run(*arguments: str) -> str:
    return subprocess.run(
        ["lscpu", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env={**os.environ, "LC_ALL": "C"},
        timeout=SECONDS,
        check=False,
    ).stdout.decode(errors="replace")
