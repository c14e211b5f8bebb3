"""The machine as shell variables, and as a Node Feature Discovery feature file."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from hwdetect.model import Accelerator, Machine, families, is_incidental
from hwdetect.text import printable

NAMESPACE = "hwdetect.feature.node.kubernetes.io"


def _common(devices: Sequence[Accelerator], field: str) -> object:
    """The value that all of `devices` have; None where they differ."""
    values = {getattr(device, field) for device in devices}
    return values.pop() if len(values) == 1 else None


def _least(devices: Sequence[Accelerator], field: str) -> object:
    values = [getattr(device, field) for device in devices]
    return min(values) if values and None not in values else None


def shell_exports(machine: Machine) -> str:
    """About the main family of usable devices. What is unknown or mixed is empty."""
    main = [d for group in families(machine.accelerators, usable=True)[:1] for d in group if not is_incidental(d)]
    values = {
        "HWDETECT_KIND": _common(main, "kind"),
        "HWDETECT_VENDOR": _common(main, "vendor"),
        "HWDETECT_MODEL": _common(main, "model"),
        "HWDETECT_NAME": _common(main, "name"),
        "HWDETECT_COUNT": len(main),
        "HWDETECT_COMPUTE_CAPABILITY": _least(main, "compute_capability"),
        "HWDETECT_CPU_BUDGET": machine.cpu.budget,
        **build_targets(machine),
    }
    texts = {name: "" if value is None else printable(str(value)) for name, value in values.items()}
    return "".join(f"export {name}={shlex.quote(text)}\n" for name, text in texts.items())


def build_targets(machine: Machine) -> dict[str, str]:
    """A list that left out one of the GPUs would build what cannot run on it, so there is none then."""
    targets = {}
    capabilities = {
        device.compute_capability for device in machine.usable if device.vendor == "nvidia" and device.kind == "gpu"
    }
    if capabilities and None not in capabilities:
        ordered = sorted(filter(None, capabilities))
        targets["TORCH_CUDA_ARCH_LIST"] = ";".join(map(str, ordered))
        targets["CMAKE_CUDA_ARCHITECTURES"] = ";".join(f"{major}{minor}" for major, minor in ordered)
    amd = [device for device in machine.usable if (device.vendor, device.kind) == ("amd", "gpu")]
    gfx = {device.target for device in [d for d in amd if not is_incidental(d)] or amd}
    if gfx and None not in gfx:
        targets["PYTORCH_ROCM_ARCH"] = ";".join(sorted(filter(None, gfx), key=lambda target: (len(target), target)))
    return targets


def feature_file(machine: Machine) -> str:
    """A label that would be true of only some devices is left out; counts by model stand in for it."""
    labels: dict[str, object] = {}
    for kind in ("gpu", "tpu", "npu"):
        devices = [device for device in machine.usable if device.kind == kind and not is_incidental(device)]
        memory, capability = _least(devices, "memory_bytes"), _least(devices, "compute_capability")
        labels[f"{kind}.count"] = len(devices)
        labels |= {
            f"{kind}.{field}": _common(devices, field)
            for field in ("vendor", "model", "variant", "architecture", "target")
        }
        labels[f"{kind}.product"] = _common(devices, "name")
        labels[f"{kind}.memory-mib"] = memory >> 20 if isinstance(memory, int) else None
        if isinstance(capability, tuple):
            labels |= {f"{kind}.compute.major": capability[0], f"{kind}.compute.minor": capability[1]}
        models = Counter(label_text(device.model or "unknown", 40) for device in devices)
        labels |= {f"{kind}.{model}.count": count for model, count in models.items()}
    labels |= {f"driver.{label_text(vendor, 40)}": version for vendor, version in machine.drivers.items()}
    if machine.slice:
        labels |= {"tpu.slice": machine.slice.name, "tpu.topology": machine.slice.topology}
    labels["numa.nodes"] = sum(bool(node.cpus) for node in machine.numa) or None
    labels["rdma.count"] = sum(bool(nic.rdma and nic.up) for nic in machine.nics)
    return "".join(
        f"{NAMESPACE}/{name}={label_text(str(value))}\n" for name, value in labels.items() if value is not None
    )


def label_text(text: str, most: int = 63) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "", "-".join(text.split())).strip("_.-")[:most].rstrip("_.-")
