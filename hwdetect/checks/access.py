"""Why a device that is present cannot be used."""

from hwdetect.checks.evidence import MASKS, Evidence
from hwdetect.checks.finding import Status, Verdict, check, ok, skip
from hwdetect.model import Accelerator, families
from hwdetect.probes.vendors.nvidia import MISMATCHED
from hwdetect.text import plural, some

HIDES_ALL = ("", "-1", "none", "nodevfiles")  # The usual ways to ask for no device.


def _wants_none(e: Evidence) -> bool:
    return not e.usable() and any(e.env[name].strip().lower() in HIDES_ALL for name in MASKS if name in e.env)


def _listed(devices: list[Accelerator]) -> str:
    reasons = dict.fromkeys(device.reason for device in devices)
    return "; ".join(f"{some(d.id for d in devices if d.reason == reason)}: {reason}" for reason in reasons)


@check("driver-bound", "No runtime can use a device without its compute driver.")
def driver_bound(e: Evidence) -> Verdict:
    unbound = [device for device in e.present if device.state == "no_driver"]
    if not unbound:
        return ok(f"{plural(len(e.present), 'accelerator')} with a driver") if e.present else skip("no accelerator")
    message = f"{len(e.present)} on the bus → {len(e.present) - len(unbound)} with a driver; {_listed(unbound)}"
    # Beside devices that have a driver, a card that is passed through or of another model is likely meant so.
    working = {device.pci_id for device in e.present if device.state != "no_driver"}
    odd = any(device.pci_id in working and "vfio" not in (device.reason or "") for device in unbound)
    status: Status = "fail" if not working else "warn" if odd and e.usable() else "info"
    return Verdict(status, message, "Install and load the vendor's driver, and unbind any other; see dmesg.", "host")


@check("device-visibility", "The job sees fewer devices than it was meant to.", about_the_job=True)
def device_visibility(e: Evidence) -> Verdict:
    bound = [device for device in e.present if device.state != "no_driver"]
    if not bound:
        return skip("no accelerator with a driver")
    groups = [group for group in families(tuple(e.present)) if any(device in bound for device in group)]
    message = "; ".join(_chain(e, group) for group in groups)
    masked = [device for device in bound if device.state == "masked"]
    variables = list(dict.fromkeys(name for device in masked if (name := _variable(e, device))))
    faults = [warning for warning in e.machine.warnings if warning.id == "mask-entry"]
    intended = any(e.env[name].strip().lower() in HIDES_ALL for name in variables)
    if unknown := [device for device in bound if device.state == "unknown"]:
        return skip(f"{message}; {_listed(unknown)}")
    if not intended and (masked and not e.usable() or faults and e.usable()):
        name = variables[0] if variables else faults[0].source
        family = next((group for group in groups if any(device in masked for device in group)), groups[0])
        fix = _mask_fix(name, family)
        detail = "".join(f"; {fault.message.partition(': ')[2]}" for fault in faults[:2])
        return Verdict("warn" if e.usable() else "fail", message + detail, fix, "script")
    if e.usable():
        return ok(message)
    if intended:
        return Verdict("info", message, f"If the job needs a device, unset {variables[0]}.", "script")
    if refused := [device for device in bound if device.state == "not_granted"]:
        fix = (
            "If the job needs a device, request one: --gpus, a pod's resource limit or --gres. Check the node's group."
        )
        return Verdict("info", f"{message}; {refused[0].reason}", fix, "pod")
    return skip(message)


def _mask_fix(name: str, family: list[Accelerator]) -> str:
    if name in ("HABANA_VISIBLE_MODULES", "NEURON_RT_VISIBLE_CORES", "FURIOSA_DEVICES"):
        return f"Correct {name}, which does not count devices from 0, or unset it."
    count = sum(device.state in ("usable", "masked") for device in family)
    numbers = ",".join(map(str, range(count))) if count <= 8 else f"0 to {count - 1}"
    renumbered = any(device.state == "not_granted" for device in family)
    use = "The container renumbers its devices from 0: use" if renumbered else "Use"
    return f"{use} {numbers} in {name}, or unset it."


def _variable(e: Evidence, device: Accelerator) -> str | None:
    return next((name for name in e.env if device.reason == f"hidden by {name}"), None)


def _chain(e: Evidence, family: list[Accelerator]) -> str:
    """'8 on the bus → 8 with a driver → 2 granted → 0 after CUDA_VISIBLE_DEVICES=4,5'"""
    left, steps = len(family), [f"{len(family)} on the bus"]
    masks = " ".join(f"{name}={e.env[name]}" for name in e.env if any(_variable(e, d) == name for d in family))
    for state, words, always in (
        ("no_driver", "with a driver", True),
        ("failed", "working", False),
        ("unknown", "readable", False),
        ("not_granted", "granted", True),
        ("masked", f"after {masks or 'the rules for MIG'}", False),
    ):
        lost = sum(device.state == state for device in family)
        left -= lost
        steps += [f"{left} {words}"] if lost or always else []
    return f"{family[0].vendor} {family[0].kind.upper()}s: {' → '.join(steps)}"


@check("device-order", "cuda:N may be another GPU than the one that was meant, or that a rank is pinned to.", True)
def device_order(e: Evidence) -> Verdict:
    if doubt := next((warning for warning in e.machine.warnings if warning.id == "device-order"), None):
        return Verdict("info", doubt.message.partition(";")[0], "Set CUDA_DEVICE_ORDER=PCI_BUS_ID.", "script")
    return ok("CUDA's order is bus order") if len(e.usable("nvidia")) > 1 else skip("fewer than two usable NVIDIA GPUs")


@check("device-failed", "Work that touches the device fails or hangs.")
def device_failed(e: Evidence) -> Verdict:
    failed = [device for device in e.present if device.state == "failed" and device.reason != MISMATCHED]
    if not failed:
        answering = [d for d in e.present if d.state in ("usable", "masked", "not_granted")]
        return (
            ok(f"no sign of failure in {plural(len(answering), 'device')}") if answering else skip("no working device")
        )
    # A mask that still finds all that it names has not lost a device of this job's.
    satisfied = _wants_none(e) or (
        any(name in e.env for name in MASKS) and e.usable() and all(w.id != "mask-entry" for w in e.machine.warnings)
    )
    ours = not satisfied and any(device.granted is not False for device in failed)
    fix = "Drain and restart the node; check power, cooling and dmesg (Xid 79)."
    return Verdict("fail" if ours else "info", _listed(failed), fix, "host")


@check("driver-library", "CUDA and NVML refuse to start.")
def driver_library(e: Evidence) -> Verdict:
    if mismatch := next((warning for warning in e.machine.warnings if warning.id == "driver-mismatch"), None):
        fix = "Reboot or reload the NVIDIA modules, then pin the driver packages; put no driver in the image."
        return Verdict("fail", mismatch.message, fix, "host")
    version = e.machine.drivers.get("nvidia")
    if version and (e.library_version == version or "devices" in (e.nvml or {})):
        return ok(f"the kernel module and its library are both {version}")
    return skip("no NVIDIA driver and library to compare")


@check("container-access", "GPUs that the container was given can no longer be opened; the hardware is fine.", True)
def container_access(e: Evidence) -> Verdict:
    lost_in_nvml = (e.nvml or {}).get("error") == "Unknown"
    if (e.control_denied or lost_in_nvml) and not _wants_none(e):
        fix = (
            "Recreate the container, and add the /dev/char links so that systemctl daemon-reload cannot revoke "
            "access. Outside a container, join the group that owns /dev/nvidiactl."
        )
        message = "/dev/nvidiactl exists but is denied" if e.control_denied else "NVML fails with Unknown Error"
        return Verdict("fail", message, fix, "host")
    return ok("the NVIDIA device nodes may be opened") if e.usable("nvidia") else skip("no usable NVIDIA GPU")


@check("tpu-holder", "A TPU admits one process, so this job's runtime will not start.", about_the_job=True)
def tpu_holder(e: Evidence) -> Verdict:
    if not e.holders:
        return skip(
            "no usable TPU"
            if e.holders is None and not e.usable("google")
            else "no holder is in sight; other users' and containers' processes are hidden"
        )
    names = some(f"{h.get('name')} (pid {h.get('pid')}) holds {some(h['nodes'], 2)}" for h in e.holders)
    return Verdict("warn", names, "End that process, or give each process its own TPU_VISIBLE_CHIPS.", "script")


@check("detection", "Facts that could not be read are missing, and the checks that need them are skipped.")
def detection(e: Evidence) -> Verdict:
    judged_elsewhere = ("mask-entry", "device-order", "driver-mismatch")
    if doubts := [warning.message for warning in e.machine.warnings if warning.id not in judged_elsewhere]:
        return Verdict("info", some(doubts, 3, "; "), "Run `hwdetect` for the whole list.", "script")
    return ok("every file that detection needs was readable")


CHECKS = (
    driver_bound,
    device_visibility,
    device_order,
    device_failed,
    driver_library,
    container_access,
    tpu_holder,
    detection,
)
