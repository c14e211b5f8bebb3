"""Whether the installed frameworks and toolkit fit the hardware."""

import re

from hwdetect.checks.evidence import Evidence
from hwdetect.checks.finding import Verdict, check, ok, skip
from hwdetect.probes.vendors.nvidia.driver import branch
from hwdetect.text import some

Version = tuple[int, ...]
# Any minor version runs on its major's first driver (astral-sh/uv, uv-torch).
FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
# The first toolkit that can build for a capability (JuliaGPU/CUDA.jl, compatibility.jl).
FIRST_TOOLKIT: dict[Version, Version] = {
    (7, 0): (9, 0),
    (7, 5): (10, 0),
    (8, 0): (11, 0),
    (8, 6): (11, 1),
    (8, 7): (11, 4),
    (8, 9): (11, 8),
    (9, 0): (11, 8),
    (10, 0): (12, 8),
    (10, 3): (12, 9),
    (10, 7): (13, 4),
    (11, 0): (13, 0),
    (12, 0): (12, 8),
    (12, 1): (12, 9),
}
OLDEST_IN_CUDA_13 = (7, 5)
JAX_PLUGINS = {"nvidia": "jax-cuda", "amd": "jax-rocm", "google": "libtpu"}
TORCH_BUILDS = {"nvidia": "cuda", "amd": "hip", "intel": "xpu"}


def versions(e: Evidence) -> dict[str, str]:
    return {name: version for name, version in ((e.packages or {}).get("versions") or {}).items() if version}


def numbers(version: str) -> Version:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:2]))


@check("framework-build", "The framework will run on the CPU without saying so.", about_the_job=True)
def framework_build(e: Evidence) -> Verdict:
    installed, torch = versions(e), (e.packages or {}).get("torch")
    vendors = {device.vendor for device in e.usable() if device.kind != "npu"}
    fits: dict[str, bool] = {}
    if "jax" in installed and (plugins := tuple(JAX_PLUGINS[v] for v in vendors if v in JAX_PLUGINS)):
        built_in = "+cuda" in installed.get("jaxlib", "") and "nvidia" in vendors
        fits[f"jax {installed['jax']}"] = built_in or any(name.startswith(plugins) for name in installed)
    if torch and (builds := [TORCH_BUILDS[vendor] for vendor in vendors if vendor in TORCH_BUILDS]):
        fits[f"torch {installed.get('torch', '')}"] = any(map(torch.get, builds))
    if not fits:
        return skip("neither JAX nor PyTorch was found beside hwdetect" if vendors else "no usable GPU or TPU")
    if all(fits.values()):
        return ok(f"{some(fits)}: built for {some(sorted(vendors))}")
    message = f"{some(name for name, fit in fits.items() if not fit)}: not built for {some(sorted(vendors))} devices"
    # A CPU build beside an accelerated framework is usually there for data loading.
    return Verdict("info" if any(fits.values()) else "warn", message, "Install the accelerator build.", "pod")


@check("cuda-version", "CUDA fails to start, or finds no kernel for the GPU.", about_the_job=True)
def cuda_version(e: Evidence) -> Verdict:
    gpus = e.usable("nvidia")
    builds = {name: numbers(name) for name in versions(e) if re.fullmatch(r"jax-cuda[0-9]+-plugin", name)}
    builds["torch"] = numbers(((e.packages or {}).get("torch") or {}).get("cuda") or "")
    builds["the toolkit"] = numbers(e.toolkit or "")
    builds = {name: version for name, version in builds.items() if version}
    if not gpus or not builds:
        return skip("no CUDA toolkit or framework build was found" if gpus else "no usable NVIDIA GPU")
    capabilities = sorted({gpu.compute_capability for gpu in gpus if gpu.compute_capability})
    driver = None if gpus[0].integrated and not gpus[0].pci else branch(e.machine.drivers.get("nvidia"))
    loaded = ((e.nvml or {}).get("cuda") or 0) // 1000  # Of the libcuda that really loads.
    problems: list[tuple[bool, str]] = []  # Whether it is sure to stop the job, and what it is.
    for name, version in builds.items():
        what, is_toolkit = f"{name} (CUDA {'.'.join(map(str, version))})", name == "the toolkit"
        if driver and driver < (needed := FIRST_DRIVER.get(version[0], 0)) and loaded < version[0]:
            certain = not is_toolkit and not e.forward_compatible
            problems.append((certain, f"{what} needs driver {needed}, and this is {e.machine.drivers['nvidia']}"))
        for capability in capabilities:
            # Binaries built for X.0 run on X.y, but compiling for X.y takes a toolkit that knows it.
            first = FIRST_TOOLKIT.get(capability if is_toolkit else (capability.major, 0), ())
            if version < first[: len(version)] or (version[0] >= 13 and capability < OLDEST_IN_CUDA_13):
                problems.append((not is_toolkit, f"{what} does not support compute capability {capability}"))
    if problems:
        fix = "Install a build for a CUDA version that fits the driver and the GPU, or have the driver upgraded."
        return Verdict(
            "fail" if any(sure for sure, _ in problems) else "warn", some((p for _, p in problems), 3, "; "), fix, "pod"
        )
    if not driver or not capabilities:
        return skip("the driver's version or the compute capability is unknown")
    return ok(f"{some(builds)}: fit driver {driver} and capability {some(map(str, capabilities))}")


CHECKS = (framework_build, cuda_version)
