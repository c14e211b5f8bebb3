"""Each check fires on its fault, and stays quiet on a near miss."""

import subprocess
import sys

import pytest
from fixtures.builder import GIB
from fixtures.hosts import HGX, HOSTS, nvml_gpu
from helpers.product import cli

from hwdetect.checks import CHECKS
from hwdetect.host.sources import holders, packages

PORT, SWITCH_PORT = "sys/class/infiniband/mlx5_3/ports", "0000:5d:02.0"


def pci(address, **files):
    return lambda root: root.files(root.devices[address], **files)


def write(name, content):
    return lambda root: root.write(name, content)


def remove(*names):
    return lambda root: root.remove(*names)


def env(**variables):
    return lambda root: root.environ(**variables)


def answer(source, **content):
    return lambda root: root.answer(source, **content)


def nvml(**changes):
    return answer("nvml", devices=[nvml_gpu(n, **(changes if n == 3 else {})) for n in range(8)])


def installed(torch=None, **versions):
    return answer("packages", versions={name.replace("_", "-"): text for name, text in versions.items()}, torch=torch)


def library(version):
    def install(root):
        root.write(f"usr/lib64/libnvidia-ml.so.{version}", "")
        (root.path / "usr/lib64/libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{version}")

    return install


def quota(cpus):
    return lambda root: root.cgroup({"": {"cpu.max": f"{cpus}00000 100000"}})


def allow(cpus):
    return lambda root: root.allow(cpus)


def acs(control):
    def configure(root):
        for address, folder in root.devices.items():
            capability = b"\x0d\0\x01\0\0\0" + bytes([control if address == SWITCH_PORT else 0])
            root.write(f"{folder}/config", (bytes(256) + capability).ljust(4096, b"\0"))

    return configure


def tpus(device):
    return lambda root: root.tpus(device, 1)


def unbind(root):
    root.remove(*(f"{root.devices[address]}/driver" for address in HGX))


def passed_through(root):
    root.vfio("0000:f0:00.0", "10de:2330", "0302", 14)


def second_model(root):
    root.nvidia({"0000:f0:00.0": 1}, "1eb8", "Tesla T4", minors=[8])


def deny_control(root):
    root.node_file("dev/nvidiactl", denied=True)


def memlock(root):
    root.limits(65536)


def unlimited_stack(root):
    root.edit("proc/self/limits", "8388608  ", "unlimited")


def closed_module(root):
    root.edit("proc/driver/nvidia/version", "Open Kernel", "Kernel")


def virtual(root):
    root.edit("proc/cpuinfo", "avx2", "avx2 hypervisor")


narrow = pci(HGX[3], current_link_width=8, current_link_speed="32.0 GT/s PCIe")
off_the_bus = pci(HGX[3], config=b"\xff" * 64)
port_down = write(f"{PORT}/1/state", "1: DOWN")
no_peermem = remove("sys/module/nvidia_peermem")
madvise = write("sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
no_policy = answer("process", memory_policy_allowed=False)
other_gpus = env(CUDA_VISIBLE_DEVICES="0,1")

# The check, its status, and what is done to a healthy eight-GPU host.
CASES = [
    ("driver-bound", "fail", [unbind]),
    ("driver-bound", "info", [passed_through]),
    ("device-visibility", "fail", [env(CUDA_VISIBLE_DEVICES="8")]),
    ("device-visibility", "warn", [env(CUDA_VISIBLE_DEVICES="0,8")]),
    ("device-visibility", "info", [env(CUDA_VISIBLE_DEVICES="")]),
    ("device-visibility", "info", [remove(*(f"dev/nvidia{n}" for n in range(8)))]),
    ("device-order", "info", [second_model]),
    ("device-order", "ok", [second_model, env(CUDA_DEVICE_ORDER="PCI_BUS_ID")]),
    ("device-failed", "fail", [off_the_bus]),
    ("device-failed", "info", [off_the_bus, remove("dev/nvidia3")]),
    ("device-failed", "info", [off_the_bus, env(CUDA_VISIBLE_DEVICES="")]),
    ("driver-library", "fail", [library("565.57.02")]),
    ("driver-library", "ok", [library("565.57.01")]),
    ("container-access", "fail", [deny_control]),
    ("container-access", "fail", [answer("nvml", error="Unknown")]),
    ("container-access", "ok", [answer("nvml", error="LibraryNotFound")]),
    ("tpu-holder", "warn", [tpus("0062"), answer("holders", holders=[{"pid": 7, "nodes": ["/dev/vfio/0"]}])]),
    ("tpu-holder", "skip", [tpus("0062"), write("tmp/libtpu_lockfile", ""), answer("holders", holders=[])]),
    ("detection", "info", [write("proc/meminfo", "nonsense")]),
    ("detection", "ok", []),
    ("nvml-response", "fail", [answer("nvml", error="Timeout", detail="no answer")]),
    ("nvml-response", "skip", [answer("nvml", error="LibraryNotFound")]),
    ("fabric-manager", "fail", [nvml(fabric="not started")]),
    ("fabric-manager", "skip", []),
    ("gpu-memory", "fail", [nvml(uncorrected_errors=1)]),
    ("gpu-memory", "fail", [nvml(remap_failed=True)]),
    ("gpu-memory", "warn", [nvml(remap_pending=True)]),
    ("gpu-memory", "ok", [nvml(uncorrected_errors=1), other_gpus]),
    ("gpu-slowdown", "warn", [nvml(throttle=0x48)]),
    ("gpu-slowdown", "ok", [nvml(throttle=0x05)]),
    ("framework-build", "warn", [installed(jax="0.6.2")]),
    ("framework-build", "warn", [installed({"cuda": None, "hip": "6.2"})]),
    ("framework-build", "info", [installed({"cuda": None}, jax="0.6.2", jax_cuda12_plugin="0.6.2")]),
    ("cuda-version", "fail", [installed({"cuda": "13.0"})]),
    ("cuda-version", "fail", [installed({"cuda": "11.7"})]),
    ("cuda-version", "warn", [write("usr/local/cuda/version.json", '{"cuda": {"version": "13.0.1"}}')]),
    ("cuda-version", "ok", [installed({"cuda": "12.9"}, jax_cuda12_plugin="0.6.2")]),
    ("pcie-width", "warn", [narrow]),
    ("pcie-width", "info", [pci(HGX[3], current_link_width=8)]),
    ("pcie-width", "ok", [narrow, pci(SWITCH_PORT, max_link_width=8)]),
    ("pcie-width", "ok", [narrow, other_gpus]),
    ("pcie-width", "skip", [narrow, virtual]),
    ("pcie-acs", "warn", [acs(0x1D)]),
    ("pcie-acs", "ok", [acs(0x01)]),
    ("pcie-acs", "skip", []),
    ("iommu", "info", [pci(HGX[3], **{"iommu_group/type": "DMA-FQ"})]),
    ("iommu", "ok", [pci(address, **{"iommu_group/type": "identity"}) for address in HGX]),
    ("gpudirect-rdma", "warn", [no_peermem, closed_module]),
    ("gpudirect-rdma", "info", [no_peermem]),
    ("rdma-port", "warn", [port_down]),
    ("rdma-port", "warn", [port_down, env(CUDA_VISIBLE_DEVICES=0, NCCL_IB_HCA="mlx5")]),
    ("rdma-port", "warn", [write(f"{PORT}/2/state", "1: DOWN"), env(NCCL_IB_HCA="=mlx5_3:2")]),
    ("rdma-port", "warn", [write(f"{PORT}/1/rate", "100 Gb/sec (4X EDR)"), env(CUDA_VISIBLE_DEVICES=3)]),
    ("rdma-port", "ok", [port_down, env(NCCL_IB_HCA="^=mlx5_3")]),
    ("rdma-port", "ok", [lambda root: root.infiniband("0000:f0:00.0", "mlx5_8", 1, up=False)]),
    ("shm-size", "warn", [lambda root: root.mounts(shm="65536k")]),
    ("shm-size", "warn", [answer("process", shm_bytes=8 * GIB, shm_free_bytes=1 << 20)]),
    ("shm-size", "ok", [lambda root: root.mounts(shm="1g")]),
    ("memlock", "warn", [memlock]),
    ("memlock", "ok", [memlock, write("proc/self/status", "CapEff:\t0000000000004000")]),
    ("memlock", "skip", [memlock, remove("dev/infiniband")]),
    ("cpu-quota", "warn", [quota(8), env(OMP_NUM_THREADS=4, LOCAL_RANK=0, LOCAL_WORLD_SIZE=4)]),
    ("cpu-quota", "warn", [quota(2), env(OMP_NUM_THREADS=1, LOCAL_RANK=0, LOCAL_WORLD_SIZE=8)]),
    ("cpu-quota", "ok", [quota(8), env(OMP_NUM_THREADS=8)]),
    ("cpu-quota", "skip", [remove("proc/self/cgroup")]),
    ("numa-locality", "warn", [allow("0-7")]),
    ("numa-locality", "warn", [allow("0,16"), env(LOCAL_RANK=0, LOCAL_WORLD_SIZE=2)]),
    ("numa-locality", "ok", [allow("8-9"), env(FLUX_TASK_LOCAL_ID=5)]),
    ("numa-locality", "skip", [pci(HGX[3], numa_node=-1, local_cpulist="0-31")]),
    ("numa-balancing", "info", [write("proc/sys/kernel/numa_balancing", 2)]),
    ("numa-balancing", "ok", []),
    ("memory-policy", "warn", [no_policy, installed(nvidia_nccl_cu12="2.26.2")]),
    ("memory-policy", "info", [no_policy, installed(nvidia_nccl_cu12="2.26.5")]),
    ("stack-limit", "warn", [unlimited_stack]),
    ("stack-limit", "ok", [unlimited_stack, installed(nvidia_nccl_cu12="2.28.3")]),
    ("tpu-hugepages", "warn", [tpus("006f"), madvise]),
    ("tpu-hugepages", "skip", [tpus("005e"), madvise]),
]


@pytest.mark.parametrize("id, status, changes", CASES, ids=[f"{id}-{status}" for id, status, _ in CASES])
def test_check(board, id, status, changes):
    for change in changes:
        change(board)
    done = cli("doctor", "--json", root=board)
    checks = {check["id"]: check for check in done.json["checks"]}
    assert checks[id]["status"] == status, checks[id]["message"]
    assert all(checks[id][key] for key in ("effect", "fix", "owner")) == (status in ("info", "warn", "fail"))
    assert not [
        other
        for other in checks.values()
        if other["id"] != id and (other["status"] in ("warn", "fail") or "itself" in other["message"])
    ]
    assert done.status == (status == "fail")


def test_every_check_has_a_case_and_a_near_miss():
    assert all(len({status for id, status, _ in CASES if id == check.id}) > 1 for check in CHECKS)


@pytest.mark.parametrize("name", sorted(set(HOSTS) - {"container"}))
def test_healthy_hosts_have_no_warnings(named, name):
    assert cli("doctor", "--strict", root=named(name)).status == 0


def test_the_chain_and_its_fix(named):
    words = cli("doctor", root=named("container"), CUDA_VISIBLE_DEVICES="4,5").words
    assert (
        "8 on the bus → 8 with a driver → 2 granted → 0 after CUDA_VISIBLE_DEVICES=4,5" in words and "use 0,1" in words
    )


def test_selection(named):
    root = named("container")
    assert [
        cli("doctor", *flags, root=root).status
        for flags in ([], ["--strict"], ["--strict", "--ignore", "SHM-size"], ["--only", "shm"])
    ] == [0, 1, 0, 2]
    assert [check["id"] for check in cli("doctor", "--json", "--only", "memlock", root=root).json["checks"]] == [
        "memlock"
    ]


def test_an_amd_cards_real_link_is_above_its_own_switch(root):
    chain = ("0000:00:01.0", "0000:01:00.0", "0000:02:00.0")
    root.amd({"0000:03:00.0": 0}, "740f", 90010, 64)
    root.remove("sys/bus/pci/devices/0000:03:00.0", "sys/bus/pci/drivers/amdgpu")
    root.pci("0000:03:00.0", "1002:740f", "0380", 0, "amdgpu", behind=chain)
    for bridge in chain[1:]:
        root.files(root.devices[bridge], vendor="0x1002", current_link_speed="16.0 GT/s PCIe")
    root.files(root.devices[chain[1]], current_link_width=4)
    assert "x4 of x16" in cli("doctor", "--only", "pcie-width", root=root).words


def test_a_real_holder_is_found(tmp_path):
    with (tmp_path / "node").open("w") as node, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=node) as holder:
        assert holders.ask([node.name])["holders"] == [{"pid": holder.pid, "name": "cat", "nodes": [node.name]}]


def test_packages_are_read_without_importing_them(tmp_path, monkeypatch):
    for name, text in {
        "torch-2.9.1.dist-info/METADATA": "Name: torch\nVersion: 2.9.1",
        "torch/version.py": "cuda: Optional[str] = '12.8'\nhip: Optional[str] = None",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert packages.ask()["torch"] == {"cuda": "12.8", "hip": None, "xpu": None} and "torch" not in sys.modules
