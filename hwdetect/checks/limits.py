"""The limits and kernel settings that the job runs under."""

from hwdetect.checks.evidence import Evidence
from hwdetect.checks.finding import Verdict, check, ok, skip
from hwdetect.checks.software import numbers, versions
from hwdetect.model import GIB
from hwdetect.pinning.devices import choose_devices
from hwdetect.pinning.planner import THREAD_VARIABLES
from hwdetect.pinning.shares import Cores
from hwdetect.probes.limits import NO_LIMIT
from hwdetect.text import format_list, format_size, plural, some

UNLIMITED = float("inf")
OLDER_TPUS = ("v2", "v3", "v4", "v4lite")


def _nodes_with_cpus(e: Evidence) -> int:
    return sum(bool(node.cpus) for node in e.machine.numa)


@check("shm-size", "DataLoader workers and NCCL die with a bus error when it fills.", about_the_job=True)
def shm_size(e: Evidence) -> Verdict:
    size, free = e.process.get("shm_bytes"), e.process.get("shm_free_bytes")
    if size is None:
        return skip("the size of /dev/shm is unknown")
    message = f"/dev/shm is {format_size(size)}"
    if size < min(GIB, (e.machine.memory.total_bytes or 4 * GIB) // 4):
        return Verdict("warn", message, "Use --shm-size=1g or more, or mount a memory-backed emptyDir there.", "pod")
    if free is not None and free < min(GIB // 4, size // 10):
        return Verdict("warn", f"{message}, with {format_size(free)} free", "Remove stale files from it.", "script")
    return ok(message)


@check("memlock", "RDMA cannot register memory, so NCCL fails or falls back to sockets.", about_the_job=True)
def memlock(e: Evidence) -> Verdict:
    limit = e.limits.get("locked memory")
    if not any(nic.rdma and nic.granted is not False for nic in e.machine.nics):
        return skip("no RDMA device that this job may use")
    if limit is None:
        return skip("the locked-memory limit is unknown")
    if limit == UNLIMITED or e.may_lock_memory:
        return ok("locked memory is unlimited" if limit == UNLIMITED else "CAP_IPC_LOCK lifts the locked-memory limit")
    fix = "Use --ulimit memlock=-1; under Slurm, set PropagateResourceLimitsExcept=MEMLOCK."
    return Verdict("warn", f"locked memory is limited to {format_size(int(limit))}, with RDMA present", fix, "pod")


@check("cpu-quota", "Spinning thread pools use up the quota and are then stopped for the rest of each period.", True)
def cpu_quota(e: Evidence) -> Verdict:
    cpu = e.machine.cpu
    if cpu.quota is None:
        garbled = any("/cpu." in warning.source for warning in e.machine.warnings)
        return (
            ok("no CPU quota")
            if cpu.sources.get("quota") == NO_LIMIT and not garbled
            else skip("the quota cannot be read")
        )
    stated = {name: e.env[name].partition(",")[0].strip() for name in THREAD_VARIABLES if name in e.env}
    counts = {name: int(text) for name, text in stated.items() if text.isdecimal() and len(text) < 9}
    ranks, name = e.rank.size or 1, max(counts, key=counts.__getitem__, default=THREAD_VARIABLES[0])
    each = int(max(1, cpu.quota) / ranks)
    quota = f"the quota is {cpu.quota:g} CPUs" + (f" ({e.throttled:.0%} of periods throttled)" if e.throttled else "")
    message = f"{quota}, for {plural(ranks, 'rank')}" + (f" with {name}={counts[name]}" if counts else "")
    if not each:
        return Verdict("warn", message, "Raise the CPU limit, or start fewer ranks.", "pod")
    fix = f"Set {name}={each}, launch with `hwdetect run --threads auto`, or raise the CPU limit."
    if counts.get(name, 0) > each:
        return Verdict("warn", message, fix, "script")
    if not counts and len(cpu.allowed) > each:
        return Verdict("info", f"{quota}, but thread pools may size themselves for {len(cpu.allowed)}", fix, "script")
    return ok(message)


@check("numa-locality", "Feeding the device is slow: its data crosses sockets, or one core does all the work.", True)
def numa_locality(e: Evidence) -> Verdict:
    cpu, devices = e.machine.cpu, e.usable()
    if not devices:
        return skip("no usable accelerator")
    if e.rank.rank is not None and e.rank.size != 1:  # It sees the other ranks' devices too.
        pool = choose_devices(e.machine)
        devices = [pool[e.rank.rank % len(pool)]] if pool else devices
    allowed = f"this process may use CPUs {format_list(cpu.allowed)}"
    if remote := [d for d in devices if d.cpus and set(d.cpus).isdisjoint(cpu.allowed)]:
        message = f"{allowed}, none of them beside {some(f'{d.id} (node {d.numa_node})' for d in remote)}"
        fix = "Use Slurm's --gres-flags=enforce-binding, Kubernetes' Topology Manager or mpirun --bind-to none."
        return Verdict("warn", message, fix, "pod")
    if len(Cores(cpu).of(cpu.allowed)) == 1 < (cpu.cores or 0):
        return Verdict(
            "warn", f"{allowed}: a single core", "Use mpirun --bind-to none, or request more CPUs.", "script"
        )
    if unplaced := [device.id for device in devices if not device.cpus]:
        return skip(f"the NUMA node of {some(unplaced)} is unknown")
    return ok("allowed CPUs are beside each device of this process")


@check("numa-balancing", "The kernel unmaps and moves pages, which stalls communication for milliseconds.")
def numa_balancing(e: Evidence) -> Verdict:
    if e.numa_balancing is None or _nodes_with_cpus(e) < 2:
        return skip("one NUMA node" if _nodes_with_cpus(e) < 2 else "the setting cannot be read")
    message = f"kernel.numa_balancing is {e.numa_balancing}"
    return Verdict("info", message, "Set it to 0 with sysctl.", "host") if e.numa_balancing else ok(message)


@check("memory-policy", "Memory cannot be bound to a node; CPU binding still works.", about_the_job=True)
def memory_policy(e: Evidence) -> Verdict:
    allowed = e.process.get("memory_policy_allowed")
    if allowed is not False:
        return ok("memory-policy calls are allowed") if allowed else skip("get_mempolicy was not tried or is missing")
    breaks_nccl = e.usable("nvidia") and (2, 24) <= _nccl(e) < (2, 26, 5)
    fix = "Use --cap-add SYS_NICE" + (", or set NCCL_CUMEM_HOST_ENABLE=0 for this NCCL." if breaks_nccl else ".")
    return Verdict("warn" if breaks_nccl else "info", "get_mempolicy is refused", fix, "pod")


def _nccl(e: Evidence) -> tuple[int, ...]:
    version = next((version for name, version in versions(e).items() if name.startswith("nvidia-nccl")), "")
    return numbers(version) + numbers(version.split(".", 2)[-1])[:1] if version.count(".") >= 2 else numbers(version)


@check("stack-limit", "glibc then gives each thread only 2 MB of stack, which can crash NCCL before 2.28.", True)
def stack_limit(e: Evidence) -> Verdict:
    limit = e.limits.get("stack size")
    if limit is None or not e.usable("nvidia"):
        return skip("the stack limit is unknown" if e.usable("nvidia") else "no usable NVIDIA GPU")
    if limit < UNLIMITED:
        return ok(f"the stack limit is {format_size(int(limit))}")
    if _nccl(e) >= (2, 28):
        return ok("the stack is unlimited, which this NCCL makes up for")
    return Verdict("warn", "the stack size is unlimited", "Run ulimit -s 8192 before the job.", "script")


@check("tpu-hugepages", "The TPU runtime is slow to start and to shut down.")
def tpu_hugepages(e: Evidence) -> Verdict:
    if not any(device.kind == "tpu" and device.model not in (None, *OLDER_TPUS) for device in e.usable()):
        return skip("no usable TPU v5e or newer")
    if e.hugepages is None:
        return skip("the transparent hugepage setting cannot be read")
    message = f"transparent hugepages are set to {e.hugepages}"
    fix = "Write `always` to /sys/kernel/mm/transparent_hugepage/enabled."
    return ok(message) if e.hugepages == "always" else Verdict("warn", message, fix, "host")


CHECKS = (shm_size, memlock, cpu_quota, numa_locality, numa_balancing, memory_policy, stack_limit, tpu_hugepages)
