"""GPUs that torch counts but cannot use, with torch's CUDA queries mocked."""

import pytest
import torch

from panda_kit import KitError
from panda_kit.doctor import check_devices
from panda_kit.inference import devices
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.runtimes import create_runtime

NO_KERNEL_IMAGE = "CUDA error: no kernel image is available for execution on the device"


def mock_gpus(monkeypatch, gpu_count, is_driver_usable=True, unsupported_indices=()):
    def run_test_kernel(device):
        if device.index in unsupported_indices:
            raise RuntimeError(f"{NO_KERNEL_IMAGE}\nFor debugging consider passing ...")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_driver_usable)
    monkeypatch.setattr(devices, "_run_test_kernel", run_test_kernel)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"is_driver_usable": False}, "update NVIDIA's driver"),
        ({"unsupported_indices": [0]}, NO_KERNEL_IMAGE),
    ],
)
def test_unusable_gpu_falls_back_to_cpu_with_reason(monkeypatch, caplog, fault, reason):
    mock_gpus(monkeypatch, 1, **fault)
    assert create_runtime(GradingOptions(runtime="torch")).description == "torch fp32 on CPU"
    assert reason in caplog.text
    for name in "cuda", "cuda:0":
        with pytest.raises(KitError, match=f"device {name} is not available.*{reason}"):
            devices.select_devices(name)
    problem, cpu = check_devices()
    assert problem.state == "missing"
    assert reason in problem.message
    assert cpu.message.startswith("CPU")


def test_select_devices_skips_only_unusable_gpus(monkeypatch):
    mock_gpus(monkeypatch, 3, unsupported_indices=[1])
    for name in "auto", "cuda":
        assert list(map(str, devices.select_devices(name))) == ["cuda:0", "cuda:2"]
    assert devices.select_devices("cuda:2") == [torch.device("cuda", 2)]
    with pytest.raises(KitError, match="choose one of: auto, cpu, cuda, cuda:0, cuda:2"):
        devices.select_devices("gpu")
