"""What test_ray.py runs inside a network namespace of its own: `python ray_scenarios.py NAME FOLDER`."""

import fcntl
import os
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from conftest import write_photos

import advdim
from advdim.jobs.cluster import PRIVATE

MODEL = """
import pathlib, ray, time, torch

class Net(torch.nn.Sequential):
    def forward(self, x):
        doomed = pathlib.Path("doomed")
        if ray.is_initialized() and doomed.read_text() == ray.get_runtime_context().get_node_id():
            if len(x) > 2:  # past the diagnosis, in the middle of a shard
                pathlib.Path("busy").touch()
                time.sleep(600)
        return super().forward(x)

def build():
    torch.manual_seed(0)
    nn = torch.nn
    return Net(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(196, 3))
"""


def loopback_alone():
    assert [name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl", "ip6tnl"))] == [
        "lo"
    ]
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP


def lost_node():
    os.environ.update(PRIVATE)
    from ray.cluster_utils import Cluster

    Path("net.py").write_text(MODEL)
    options = {"resolutions": 16, "targets": "all", "allow_chance": True, "eight_bit": False, "limit": 32}
    options |= {"effort": "quick"}
    local = advdim.measure("net.py:build", "photos", out="local", **options)
    node = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
    doomed = cluster.add_node(**node)
    Path("doomed").write_text(doomed.node_id)

    def kill():
        while not Path("busy").exists():
            time.sleep(0.1)
        cluster.remove_node(doomed, allow_graceful=False)

    threading.Thread(target=kill, daemon=True).start()
    try:
        # A file that no node can see is named before any job starts.
        from advdim.jobs.cluster import pool_for
        from advdim.workflows.study.settings import StudySettings

        settings, cpu = StudySettings(images="photos", ray=cluster.address), advdim.devices.resolve("cpu")
        with (
            pytest.raises(advdim.InputError, match="cannot see absent"),
            pool_for(settings, cpu, Path(), [Path("absent")]),
        ):
            pass
        spread = advdim.measure("net.py:build", "photos", out="spread", ray=cluster.address, **options)
    finally:
        cluster.shutdown()
    assert Path("busy").exists() and spread.ok and len(spread.samples) == 32 * 3
    pd.testing.assert_frame_equal(spread.samples, local.samples)


def local_study():
    import tiny  # noqa: F401

    os.environ["RAY_preload_python_modules"] = "tiny"  # noqa: SIM112
    options = {
        "resolutions": 16,
        "backbones": "tiny_backbone",
        "regimes": "standard,adversarial",
        "epochs": 2,
        "limit": 4,
        "effort": "quick",
    }
    local, listeners = advdim.run_study("photos", out="local", **options), set()

    def watch():
        while True:
            listeners.update(
                c.laddr.ip for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN
            )
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    spread = advdim.run_study("photos", out="spread", ray=True, **options)
    assert spread.ok and listeners and listeners <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, listeners
    assert os.environ.get("http_proxy") != PRIVATE["http_proxy"]
    for table in ("samples", "validation", "separation"):
        pd.testing.assert_frame_equal(spread.tables[table], local.tables[table], rtol=1e-3)


if __name__ == "__main__":
    loopback_alone()
    os.chdir(sys.argv[2])
    write_photos(Path("photos"), 30)
    globals()[sys.argv[1]]()
