"""What advdim needs of Python and its libraries, and how it leaves them."""

import selectors
import socket
import subprocess
import sys

import pytest
import torch

import advdim

FACTORY = """
from pathlib import Path
import torch

class Grays(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(float(Path(__file__).with_name("gray.txt").read_text()))

def build():
    grays = next(iter(torch.utils.data.DataLoader(Grays(), 2, num_workers=1)))
    return lambda images: images.mean((2, 3)) - grays.mean()
"""
UNGUARDED = """
import torch

loader = torch.utils.data.DataLoader(torch.rand(2, 3, 4, 4), 2, num_workers=1)
if __name__ != "__main__":
    next(iter(loader))  # as the call below would, without the time that its imports take
import advdim
advdim.attack(lambda images: images.mean((2, 3)), loader)
"""
WITHOUT_INT8 = """
import sys, timm, torch, torchvision

del torch.quint8, torch.qint8, torch.qint32, torch.quantize_per_tensor
sys.modules["torch.ao.nn.quantized"] = None
import advdim
assert advdim.attack(lambda images: images.mean((2, 3)), torch.rand(2, 3, 4, 4)).distance.isfinite().all()
"""
PLAIN_MEASURE = """
import gc, sys
from advdim import cli

sys.argv = ["advdim", "measure", {model!r}, {photos!r}, "--resolutions", "8", "--out", {out!r}]
try:
    cli.main()
except SystemExit as stop:
    assert stop.code == 0
assert gc.isenabled() and gc.get_freeze_count()

import advdim.workflows.export, advdim.workflows.harden.work, advdim.workflows.localize.work
import advdim.workflows.study.estimate, advdim.workflows.study.work, advdim.workflows.subspace.work

slow = sys.modules.keys() & {{"timm", "torchvision", "torch._dynamo", "scipy.optimize", "scipy.stats"}}
assert not slow, slow
"""
# A process of its own, since no public call unpins a precision.
PRECISIONS = """
import torch
from advdim import devices

backends, cudnn, mkldnn = torch.backends, torch.backends.cudnn, torch.backends.mkldnn
kernels = [cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul]

def precisions():
    return [setting.fp32_precision for setting in (*kernels, cudnn, mkldnn, backends)]

def responses():
    with backends.flags(fp32_precision="ieee"):
        inherited = precisions()
    return precisions(), inherited

def check():
    before = responses()
    with devices.true_float32():
        assert not {"tf32", "bf16"} & set(precisions()), precisions()
    assert responses() == before, (responses(), before)

check()
for precision in ("ieee", "tf32"):
    with backends.flags(fp32_precision=precision):
        check()
with mkldnn.flags(enabled=True, allow_tf32=None, fp32_precision="bf16"):
    check()
cudnn.fp32_precision = "tf32"
check()
torch.set_float32_matmul_precision("medium")
check()
cudnn.conv.fp32_precision = "ieee"
check()
"""


def run_script(folder, text):
    (folder / "script.py").write_text(text)
    return subprocess.run([sys.executable, folder / "script.py"], capture_output=True, text=True)


def test_a_factory_may_read_its_own_dataset_with_workers(tmp_path):
    (tmp_path / "my.model.py").write_text(FACTORY)
    (tmp_path / "gray.txt").write_text("0.25")
    model = advdim.load_model(f"{tmp_path}/my.model.py:build")
    assert model(torch.ones(1, 3, 4, 4)).tolist() == [[0.75] * 3]


def test_a_script_whose_loader_has_workers_is_told_of_the_guard(tmp_path):
    message = run_script(tmp_path, UNGUARDED).stderr.splitlines()[-1]
    assert "InputError" in message and 'if __name__ == "__main__":' in message


def test_a_float_model_needs_no_quantized_types(tmp_path):
    done = run_script(tmp_path, WITHOUT_INT8)
    assert done.returncode == 0, done.stderr


def test_a_plain_model_needs_neither_timm_nor_torchvision(color_model, few_photos, tmp_path):
    script = PLAIN_MEASURE.format(model=color_model, photos=str(few_photos), out=str(tmp_path / "run"))
    done = run_script(tmp_path, script)
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr  # as a library may say at exit, of what the collector left alone


def test_precisions_are_left_as_they_were_and_still_follow_their_parents(tmp_path):
    done = run_script(tmp_path, PRECISIONS)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("extra", "typed"),
    [
        ("ray", "measure {model} {photos} --resolutions 8 --ray --out run"),
        ("onnx", "measure model.onnx {photos} --out run"),
        ("onnx", "export {model} --resolution 8 --out model.onnx"),
        ("keras", "measure model.keras {photos} --out run"),
    ],
)
def test_a_missing_extra_names_the_python_that_it_needs(
    extra, typed, command, color_model, few_photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, extra, None)
    status, _, error = command(*typed.format(model=color_model, photos=few_photos).split())
    assert status == 2 and f"[{extra}] extra, which needs Python 3.14" in error


def test_a_hub_timeout_of_years_becomes_one_that_a_socket_can_wait_for(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    advdim.load_model("timm:mobilenetv3_small_100.lamb_in1k")
    ours, theirs = socket.socketpair()
    with ours, theirs, selectors.DefaultSelector() as selector:
        selector.register(ours, selectors.EVENT_WRITE)
        assert selector.select(constants.HF_HUB_ETAG_TIMEOUT)
