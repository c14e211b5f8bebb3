"""PCIe links and the way from a GPU to the network."""

from hwdetect.checks.evidence import Evidence
from hwdetect.checks.finding import Verdict, check, ok, skip
from hwdetect.model import Accelerator, Nic
from hwdetect.paths import NearestNics
from hwdetect.text import plural, some

ON_GRACE = ("gh200", "gb200", "gb300")  # Their data goes over NVLink-C2C, and the PCIe link is narrow by design.


def _ports(e: Evidence) -> list[Nic]:
    return [nic for nic in e.machine.nics if nic.rdma and nic.granted is not False]


def _gpus_with_rdma(e: Evidence, vendor: str | None = None) -> list[Accelerator]:
    return [d for d in e.usable(vendor) if d.kind == "gpu" and not d.integrated] if any(n.up for n in _ports(e)) else []


@check("pcie-width", "Copies between the host and the device are slower in proportion.")
def pcie_width(e: Evidence) -> Verdict:
    links = {d.pci: e.links[d.pci] for d in e.usable() if d.pci and d.model not in ON_GRACE and not d.integrated}
    if not links or e.machine.cpu.virtual:
        return skip("a virtual machine's link widths are made up" if links else "no usable PCIe accelerator")
    # Speed is never judged, because it drops at idle.
    narrow = {pci: link for pci, link in links.items() if link.width and link.possible and link.width < link.possible}
    if narrow:
        busy = any(not link.idle for link in narrow.values())
        message = some(f"{pci} runs at x{link.width} of x{link.possible}" for pci, link in narrow.items())
        if busy:
            return Verdict("warn", message, "Reseat the card and check its riser.", "host")
        return Verdict("info", f"{message}, while idle", "Some cards narrow at idle: check again under load.", "script")
    if unread := [pci for pci, link in links.items() if not (link.width and link.possible)]:
        return skip(f"the link width of {some(unread)} or of its port cannot be read")
    return ok(f"{plural(len(links), 'link')} at full width")


@check("pcie-acs", "GPU-to-NIC traffic detours through the CPU, or hangs.")
def pcie_acs(e: Evidence) -> Verdict:
    tops = {nic.bridges[2] for nic in _ports(e) if nic.bridges and len(nic.bridges) > 2}
    bridges = [b for d in _gpus_with_rdma(e) if d.bridges and tops & set(d.bridges[2:3]) for b in d.bridges[2:]]
    if not bridges or e.machine.cpu.virtual:
        return skip("a virtual machine needs ACS" if bridges else "no usable GPU shares a switch with an RDMA port")
    if enabled := [bridge for bridge in bridges if e.acs.get(bridge)]:
        return Verdict(
            "warn", f"ACS redirects at {some(enabled)}", "Disable ACS in the firmware or with setpci.", "host"
        )
    if any(e.acs.get(bridge) is None for bridge in bridges):
        return skip("ACS cannot be read without CAP_SYS_ADMIN")
    return ok(f"ACS is off on {plural(len(set(bridges)), 'switch port')}")


@check("iommu", "Translating each transfer can slow or break GPUDirect RDMA.")
def iommu(e: Evidence) -> Verdict:
    modes = {gpu.pci: e.iommu.get(gpu.pci) for gpu in _gpus_with_rdma(e) if gpu.pci and gpu.model not in ON_GRACE}
    if not modes or e.machine.cpu.virtual:
        return skip("a virtual machine" if modes else "no usable PCIe GPU with RDMA")
    if translated := [pci for pci, mode in modes.items() if mode and mode.startswith("DMA")]:
        return Verdict("info", f"the IOMMU translates for {some(translated)}", "Boot with iommu=pt.", "host")
    return ok("the IOMMU passes traffic through") if all(modes.values()) else skip("no IOMMU group is visible")


@check("gpudirect-rdma", "GPU traffic to the network is staged through host memory.")
def gpudirect_rdma(e: Evidence) -> Verdict:
    if not [gpu for gpu in _gpus_with_rdma(e, "nvidia") if "GeForce" not in (gpu.name or "")]:
        return skip("no usable data-centre NVIDIA GPU with RDMA")
    if e.peer_memory:
        return ok("a peer-memory module is loaded")
    has_efa = all(nic.link_layer not in ("InfiniBand", "Ethernet") for nic in _ports(e))
    if e.open_module is None or has_efa:
        return skip("this fabric has a module of its own" if has_efa else "the driver's files cannot be read")
    message = "nvidia-peermem is not loaded" + (", but the open driver can use DMA-BUF instead" * e.open_module)
    return Verdict("info" if e.open_module else "warn", message, "Run modprobe nvidia-peermem.", "host")


@check("rdma-port", "Collectives fail, or run at the pace of a distant or slow port.")
def rdma_port(e: Evidence) -> Verdict:
    text = e.env.get("NCCL_IB_HCA", "").strip()
    ports = [nic for nic in _ports(e) if nccl_selects(text, nic.name)]
    # Uncabled and storage ports are normal, so a port matters only if it was chosen or a device relies on it.
    needed = list(ports) if text and not text.startswith("^") else []
    needed = list(dict.fromkeys([*needed, *_relied_on(ports, e.usable())]))
    if not needed:
        return skip("no RDMA port that this job relies on")
    down = [nic.name for nic in needed if nic.up is False]
    down += [port for port in e.down_ports if port in text.removeprefix("=").split(",") and not text.startswith("^")]
    if down:
        message = f"{some(down)}: down, and {'selected by NCCL_IB_HCA or ' * bool(text)}nearest to a usable device"
        return Verdict("warn", message, "Check the cable and the subnet manager.", "host")
    peers = sorted([*needed, *_relied_on(_ports(e), e.present)], key=lambda nic: nic.rate_gbit_per_s or 0)
    fastest = {nic.link_layer: nic.rate_gbit_per_s or 0 for nic in peers if nic.up}
    if slow := [n for n in needed if 0 < (n.rate_gbit_per_s or 0) < fastest.get(n.link_layer, 0)]:
        message = some(
            f"{n.name} runs at {n.rate_gbit_per_s:g} Gb/s, its peers at {fastest[n.link_layer]:g}" for n in slow
        )
        return Verdict("warn", message, "Check the cable and the switch port.", "host")
    if unread := [nic.name for nic in needed if nic.up is None]:
        return skip(f"the state of {some(unread)} cannot be read")
    return ok(f"{plural(len(needed), 'port')} up")


def _relied_on(ports: list[Nic], devices: list[Accelerator]) -> list[Nic]:
    """Each device's nearest ports. One that is down counts only if no equally near one is up."""
    nearest = NearestNics(ports)
    return [nic for tied in map(nearest.to, devices) for nic in [nic for nic in tied if nic.up] or tied]


def nccl_selects(text: str, name: str) -> bool:
    """NCCL_IB_HCA lists prefixes; a leading ^ excludes them, and = makes them whole names."""
    excludes, text = text.startswith("^"), text.removeprefix("^")
    entries = [entry.partition(":")[0] for entry in text.removeprefix("=").split(",") if entry]
    listed = any(name == entry if text.startswith("=") else name.startswith(entry) for entry in entries)
    return not entries or listed != excludes


CHECKS = (pcie_width, pcie_acs, iommu, gpudirect_rdma, rdma_port)
