"""Starts a five-node Ray cluster, runs its arguments with the cluster's address added, and exits as they do.

Ray contacts cloud metadata addresses whatever its settings, so this refuses to start unless the
network namespace has loopback alone. One node lacks hwdetect, and one dies when hwdetect starts on it.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

SET_FLAGS, UP = 0x8914, 0x1
SABOTAGE = {
    "lacking": "import sys; sys.modules['hwdetect'] = None",
    "dying": "import psutil, sys\n"
    "if 'doctor' in sys.orig_argv:\n"
    "    worker, raylet = psutil.Process().parents()[:2]; assert raylet.name() == 'raylet'\n"
    "    raylet.kill(); worker.kill()",
}

# Tunnel modules put inert devices into every namespace; without an address they lead nowhere.
assert all(name == "lo" or name.endswith("0") and "eth" not in name for _, name in socket.if_nameindex())
assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this namespace has a route"
with socket.socket() as control:
    fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH14x", b"lo", UP))

with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
    os.chdir(home)
    Path("ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 << 20, "include_dashboard": False}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "_system_config": quick})
    try:
        for _ in range(2):
            cluster.add_node(**node)
        for name, code in SABOTAGE.items():
            Path(name).mkdir()
            Path(name, "sitecustomize.py").write_text(code)
            os.environ["PYTHONPATH"] = f"{home}/{name}"
            cluster.add_node(**node)
        del os.environ["PYTHONPATH"]
        status = subprocess.run([*sys.argv[1:], cluster.address], check=False).returncode
    finally:
        cluster.shutdown()
sys.exit(status)
