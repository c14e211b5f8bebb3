"""The host's name and architecture."""

import os
from typing import Any


def ask() -> dict[str, Any]:
    if hasattr(os, "uname"):
        return {"hostname": os.uname().nodename, "architecture": os.uname().machine}
    import platform

    return {"hostname": platform.node() or None, "architecture": platform.machine() or None}
