import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from advdim import InputError, cli
from advdim.jobs.cluster import demand

# Ray runs only where loopback is all that it can reach, and none of its processes outlives the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.parametrize("scenario", ["lost_node", "local_study"])
def test_rows_from_ray_match_a_local_run(scenario, tmp_path):
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Needs a network namespace.")
    tests = Path(__file__).parent
    command = [*ISOLATED, sys.executable, tests / "ray_scenarios.py", scenario, tmp_path]
    settings = os.environ | {
        "OMP_NUM_THREADS": "1",
        "RAY_worker_niceness": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tests), os.getenv("PYTHONPATH")])),
        "HOME": str(tmp_path),
    }
    result = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-4000:]


def test_workers_ask_for_what_keeps_every_gpu_busy(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    nodes = [{"CPU": 16, "GPU": 8}, {"CPU": 64, "GPU": 4}, {"CPU": 32}]
    assert demand(nodes, gpu) == {"num_gpus": 1, "num_cpus": 2}
    assert demand(nodes, cpu) == {"num_gpus": 0, "num_cpus": 4}
    with pytest.raises(InputError, match="no node with a GPU"):
        demand(nodes[2:], gpu)


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("m p --ray", "local"),
        ("--ray timm:resnet50 p", "local"),
        ("m p --ray --seed 1", "local"),
        ("m p --ray head:6379", "head:6379"),
        ("--ray auto m p", "auto"),
    ],
)
def test_the_address_may_be_left_out(typed, address, command, monkeypatch):
    given = {}
    monkeypatch.setattr(
        cli.measure, "run_workflow", lambda name, _, images, **options: given.update(options, images=images)
    )
    assert command("measure", *typed.split())[0] == 0
    assert (given["ray"], given["images"]) == (address, "p")


def test_a_cluster_that_wants_a_token_is_named(command, color_model, few_photos, tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")

    def refuse(*arguments, **options):
        raise ray.exceptions.AuthenticationError("No token.")

    monkeypatch.setattr(ray, "init", refuse)
    options = ["--resolutions", 8, "--ray", "127.0.0.1:6379", "--out", tmp_path / "run"]
    status, _, error = command("measure", color_model, few_photos, *options)
    assert status == 2 and "RAY_AUTH_TOKEN" in error


def test_no_cluster_starts_where_ray_would_listen_on_the_network(
    command, color_model, few_photos, tmp_path, monkeypatch
):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("It was started."))
    options = ["--resolutions", 8, "--out", tmp_path / "run", "--ray", "local"]
    status, _, error = command("measure", color_model, few_photos, *options)
    assert status == 2 and "call ray.init yourself" in error
