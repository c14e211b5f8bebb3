"""How detection is to go about its work."""

from typing import Literal, NamedTuple

NVML_MODES = ("auto", "always", "never")
SCOPES = ("job", "host")


class Options(NamedTuple):
    nvml: str = "auto"
    scope: str = "job"
    jax: bool = False
    metadata: bool = False
    # What `nvml="auto"` waits for: "pinning" only what places a device, "diagnosis" all that NVML knows.
    purpose: Literal["pinning", "report", "diagnosis"] = "report"
