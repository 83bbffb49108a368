"""Find the CUDA devices that this build of torch can use."""

import logging
import warnings
from typing import NamedTuple

import torch

from panda_kit.errors import KitError

logger = logging.getLogger(__name__)


class CudaDevices(NamedTuple):
    """The GPUs that torch counts.

    Attributes:
        usable: Those that ran a test kernel.
        problems: For each of the others, its name and why it cannot be used.
    """

    usable: list[torch.device]
    problems: list[str]


def find_cuda_devices() -> CudaDevices:
    """Run a test kernel on each GPU, and report which ones work.

    `torch.cuda.device_count()` also counts GPUs whose driver is too old, and `is_available()` is
    true for a card that is older than every architecture in torch's build.
    """
    devices = CudaDevices(usable=[], problems=[])
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        problem = _find_device_problem(device)
        if problem:
            devices.problems.append(f"{device} cannot be used: {problem}")
        else:
            devices.usable.append(device)
    return devices


def select_devices(name: str) -> list[torch.device]:
    """Resolve the value of `--device`.

    Args:
        name: "auto" for every usable GPU, or the CPU if there is none; "cpu"; "cuda" for every
            usable GPU; or "cuda:N" for one GPU.

    Raises:
        KitError: The name is unknown, or its device is absent or unusable.
    """
    cpu = torch.device("cpu")
    if name == "cpu":
        return [cpu]
    is_one_gpu = name in {f"cuda:{index}" for index in range(torch.cuda.device_count())}
    # Testing the other GPUs too would leave a CUDA context on each of them.
    if is_one_gpu and not _find_device_problem(torch.device(name)):
        return [torch.device(name)]
    gpus, problems = find_cuda_devices()
    if name == "auto" or (name == "cuda" and gpus):
        devices = gpus or [cpu]
        for problem in problems:
            logger.warning("%s. Using %s.", problem, ", ".join(map(str, devices)))
        return devices
    choices = ["auto", "cpu", "cuda", *map(str, gpus)] if gpus else ["auto", "cpu"]
    message = f"device {name} is not available; choose one of: {', '.join(choices)}"
    raise KitError(". ".join([message, *problems]))


def get_device_name(device: torch.device) -> str:
    """Return a GPU's model name, such as "Tesla T4", or "CPU"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _find_device_problem(device: torch.device) -> str | None:
    # torch reports an old driver or card as a warning, which would repeat the returned problem.
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            remedy = f"update NVIDIA's driver to one that supports CUDA {torch.version.cuda}"
            return f"CUDA did not initialise; {remedy}"
        try:
            _run_test_kernel(device)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            first_line = str(error).partition("\n")[0]
            return f"{first_line}; if the card is old, install a build of torch that supports it"
    return None


def _run_test_kernel(device: torch.device) -> None:
    torch.ones(1, device=device).add(1).item()
