"""What only NVML knows about the health of this job's GPUs."""

from hwdetect.checks.evidence import Evidence
from hwdetect.checks.finding import Verdict, check, ok, skip
from hwdetect.text import plural, some

# Idle, a clock setting and the ordinary power cap of a busy GPU are left out.
SLOWDOWNS = {0x08: "hardware slowdown", 0x20: "software thermal", 0x40: "hardware thermal", 0x80: "power brake"}


def _unread(e: Evidence, what: str) -> Verdict:
    return skip(f"NVML did not give {what}" if e.usable("nvidia") else "no usable NVIDIA GPU")


@check("nvml-response", "A driver that hangs NVML will hang the job too.")
def nvml_response(e: Evidence) -> Verdict:
    answer = e.nvml or {}
    if answer.get("error") in ("Timeout", "Crashed"):
        fix = "Run doctor again when the node is quiet; if it still fails, drain and restart the node."
        return Verdict("fail", f"NVML failed: {answer.get('detail')}", fix, "host")
    if errors := [
        d["error"] for d in answer.get("devices") or () if d.get("error") not in (None, "NoPermission", "GpuIsLost")
    ]:
        fix = "Look for Xid errors in dmesg, then reset the GPU or restart the node."
        return Verdict("fail", f"NVML cannot open {plural(len(errors), 'GPU')}: {some(errors)}", fix, "host")
    return ok("NVML answers") if "devices" in answer else _unread(e, "an answer")


@check("fabric-manager", "CUDA fails with error 802 until the NVLink fabric is up.")
def fabric_manager(e: Evidence) -> Verdict:
    states = e.nvml_values("fabric")
    if waiting := [f"{gpu}: fabric {state}" for gpu, state in states.items() if state != "completed"]:
        fix = "Start the fabric manager of the driver's exact version (on GB200 it runs on the switch trays)."
        return Verdict("fail", some(waiting), fix, "host")
    if states:
        return ok(f"the fabric is up on {plural(len(states), 'GPU')}")
    return _unread(e, "the fabric's state") if e.nvswitch else skip("no NVSwitch")


@check("gpu-memory", "Results may be wrong, or the job may crash.")
def gpu_memory(e: Evidence) -> Verdict:
    errors, failed, pending = map(e.nvml_values, ("uncorrected_errors", "remap_failed", "remap_pending"))
    if broken := [f"{gpu}: row remapping has failed" for gpu, value in failed.items() if value]:
        return Verdict("fail", some(broken), "Replace the GPU.", "host")
    if bad := [
        f"{gpu}: {plural(count, 'uncorrected ECC error')} since reset" for gpu, count in errors.items() if count
    ]:
        return Verdict("fail", some(bad), "Reset the GPU.", "host")
    if waiting := [f"{gpu}: a row remapping is pending" for gpu, value in pending.items() if value]:
        return Verdict("warn", some(waiting), "Reset the GPU.", "host")
    return ok(f"no uncorrected errors on {plural(len(errors), 'GPU')}") if errors else _unread(e, "error counts")


@check("gpu-slowdown", "The GPU runs below its clock, and every rank waits for it.")
def gpu_slowdown(e: Evidence) -> Verdict:
    reasons = e.nvml_values("throttle")
    if slowed := [f"{gpu}: {name}" for gpu, bits in reasons.items() for bit, name in SLOWDOWNS.items() if bits & bit]:
        return Verdict("warn", some(slowed), "Check the node's cooling and power supply.", "host")
    return ok(f"no slowdown on {plural(len(reasons), 'GPU')}") if reasons else _unread(e, "throttle reasons")


CHECKS = (nvml_response, fabric_manager, gpu_memory, gpu_slowdown)
