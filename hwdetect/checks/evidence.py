"""Everything beyond the `Machine` that checks look at, read once so that the checks can be pure."""

import re
from typing import Any, NamedTuple

from hwdetect.checks.pci_evidence import Link, has_nvswitch, read_acs, read_link
from hwdetect.documents import parse_json
from hwdetect.host import Host
from hwdetect.model import Accelerator, Machine, is_incidental
from hwdetect.options import Options
from hwdetect.pinning.launchers import Rank, read_rank
from hwdetect.pinning.planner import THREAD_VARIABLES
from hwdetect.probes.limits import STATUS, read_mounts
from hwdetect.probes.nic import read_ports
from hwdetect.probes.pci import DEVICES, normal_address
from hwdetect.probes.vendors.nvidia import driver
from hwdetect.probes.vendors.nvidia.cards import CONTROL, NODE
from hwdetect.probes.vendors.nvidia.nvml import ask_nvml
from hwdetect.text import natural, parse_fields

PEER_MEMORY = (
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
)
PROCESS = {"shm_bytes": int, "shm_free_bytes": int, "memory_policy_allowed": bool}
PACKAGES = {"versions": {"*": str}, "torch": {"*": str}}
HOLDERS = {"holders": [{"pid": int, "name": str, "nodes": [str]}]}
MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS")
CAP_IPC_LOCK = 14


class Evidence(NamedTuple):
    machine: Machine
    env: dict[str, str]
    rank: Rank
    nvml: dict[str, Any] | None
    library_version: str | None
    open_module: bool | None
    control_denied: bool
    nvswitch: bool
    peer_memory: bool
    links: dict[str, Link]
    acs: dict[str, bool | None]
    iommu: dict[str, str | None]
    process: dict[str, Any]
    limits: dict[str, float]  # Soft limits by name; unlimited is infinity.
    may_lock_memory: bool
    throttled: float | None  # The share of periods in which the quota ran out, since the cgroup was made.
    down_ports: list[str]  # Such as mlx5_0:2.
    numa_balancing: int | None
    hugepages: str | None
    packages: dict[str, Any] | None
    toolkit: str | None
    forward_compatible: bool
    holders: list[dict[str, Any]] | None

    @property
    def present(self) -> list[Accelerator]:
        """The devices that a job could have come for: not a laptop's display, nor an unknown PCI card."""
        return [d for d in self.machine.accelerators if not is_incidental(d) and (d.model or d.kind != "npu")]

    def usable(self, vendor: str | None = None) -> list[Accelerator]:
        return [device for device in self.present if device.state == "usable" and vendor in (None, device.vendor)]

    def nvml_values(self, key: str) -> dict[str, Any]:
        """A field of NVML's answer for each usable GPU that has it, by the card's id."""
        usable = self.usable("nvidia")
        return {
            device.pci or device.id: entry[key]
            for entry in (self.nvml or {}).get("devices") or ()
            for device in usable
            if entry.get(key) is not None
            and (
                normal_address(entry.get("pci") or "") == device.pci if device.pci else entry.get("uuid") == device.uuid
            )
        }


def gather(host: Host, machine: Machine, options: Options) -> Evidence:
    """Masked devices are read too, so that a capture can be replayed under another mask."""
    devices = machine.accelerators
    addresses = list(dict.fromkeys(device.pci for device in devices if device.pci))
    nvidia = any(device.vendor == "nvidia" and device.state != "no_driver" for device in devices)
    rdma = [nic for nic in machine.nics if nic.rdma]
    bridges = {bridge for device in devices for bridge in (device.bridges or ())[1:]} if rdma else set()
    names = {*THREAD_VARIABLES, *MASKS, "NCCL_IB_HCA"}
    names |= {d.reason.removeprefix("hidden by ") for d in devices if d.reason and d.reason.startswith("hidden by ")}
    effective = host.read(STATUS, lambda text: int(parse_fields(text).get("CapEff", "0"), 16)) or 0
    return Evidence(
        machine=machine,
        env={name: value for name in sorted(names) if (value := host.env(name)) is not None},
        rank=read_rank(host.env),
        nvml=ask_nvml(host) if nvidia and options.nvml != "never" else None,
        library_version=driver.library_version(host) if nvidia else None,
        open_module=host.read(f"{driver.PROC}/version", lambda text: "Open Kernel Module" in text),
        control_denied=host.may_open(CONTROL) is False and bool(host.numbered(NODE)),
        nvswitch=nvidia and has_nvswitch(host),
        peer_memory=any(map(host.exists, PEER_MEMORY)),
        links={device.pci: read_link(host, device) for device in devices if device.pci},
        acs={bridge: read_acs(host, bridge) for bridge in sorted(bridges)},
        iommu={address: host.read(f"{DEVICES}/{address}/iommu_group/type", str) for address in addresses if rdma},
        process=_process(host, machine),
        limits=host.read("/proc/self/limits", _parse_limits) or {},
        may_lock_memory=bool(effective >> CAP_IPC_LOCK & 1),
        throttled=_throttled(host, machine),
        down_ports=[
            f"{nic.name}:{n}" for nic in rdma for n, port in read_ports(host, nic.name).items() if port[1] is False
        ],
        numa_balancing=host.read("/proc/sys/kernel/numa_balancing", natural),
        hugepages=host.read("/sys/kernel/mm/transparent_hugepage/enabled", _parse_choice),
        packages=host.ask("packages", PACKAGES) if devices else None,
        toolkit=_toolkit(host) if nvidia else None,
        forward_compatible=nvidia and host.exists("/usr/local/cuda/compat"),
        holders=_holders(host, devices),
    )


def _process(host: Host, machine: Machine) -> dict[str, Any]:
    answer = host.ask("process", PROCESS) or {}
    shm = next((mount for mount in read_mounts(host) if mount.point == "/dev/shm" and mount.kind == "tmpfs"), None)
    if answer.get("shm_bytes") is None and shm:
        found = re.search(r"\bsize=([0-9]{1,18})([kmg]?)\b", ",".join(shm.options))
        size = int(found[1]) << 10 * " kmg".index(found[2] or " ") if found else (machine.memory.total_bytes or 0) // 2
        return {**answer, "shm_bytes": size or None}  # tmpfs defaults to half of the memory.
    return answer


def _throttled(host: Host, machine: Machine) -> float | None:
    def parse(text: str) -> float | None:
        counts = parse_fields(text, " ")
        periods = natural(counts.get("nr_periods", "0"))
        return natural(counts["nr_throttled"]) / periods if periods else None

    folder = machine.cpu.sources.get("quota", "").rpartition("/")[0]
    return host.read(f"{folder}/cpu.stat", parse) if machine.cpu.quota else None


def _parse_limits(text: str) -> dict[str, float]:
    rows = re.findall(r"(?m)^Max (.+?) {2,}(unlimited|[0-9]{1,20}) ", text)
    if not rows:
        raise ValueError("it lists no limits")
    return {name: float("inf") if value == "unlimited" else int(value) for name, value in rows}


def _parse_choice(text: str) -> str:
    if not (found := re.search(r"\[(\w+)\]", text)):
        raise ValueError("it marks no setting")
    return found[1]


def _toolkit(host: Host) -> str | None:
    def parse(text: str) -> str | None:
        document = parse_json(text)
        cuda = document.get("cuda") if isinstance(document, dict) else None
        return str(cuda["version"]) if isinstance(cuda, dict) else None

    return host.read("/usr/local/cuda/version.json", parse, newline=False) or host.env("CUDA_VERSION")


def _holders(host: Host, devices: tuple[Accelerator, ...]) -> list[dict[str, Any]] | None:
    nodes = [node for device in devices if device.kind == "tpu" and device.state == "usable" for node in device.nodes]
    nodes = [node for node in nodes if node != "/dev/vfio/vfio"]  # Every VFIO user opens that one.
    answer = host.ask("holders", HOLDERS, nodes=nodes) if nodes else None
    return [h for h in answer.get("holders") or () if set(h.get("nodes") or ()) & set(nodes)] if answer else None
