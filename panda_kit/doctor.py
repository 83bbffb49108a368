"""Check this machine's libraries, devices and weights, and say what to install."""

import platform
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Literal, NamedTuple

import psutil

from panda_kit import __version__
from panda_kit.errors import KitError, summarise_error
from panda_kit.execution.resources import get_cpu_count
from panda_kit.execution.worker import Worker, WorkerError
from panda_kit.execution.worker_pool import DEFAULT_TIMEOUT_SECONDS
from panda_kit.inference.options import GradingOptions
from panda_kit.kaggle.deploy.credentials import find_credentials

State = Literal["ok", "missing", "broken"]


class CheckResult(NamedTuple):
    """One line of the report. Only the state "broken" prevents grading."""

    topic: str
    state: State
    message: str


class Library(NamedTuple):
    """A module to check, what needs it, and the packages that provide it."""

    module: str
    purpose: str
    packages: str
    is_required: bool = False


LIBRARIES = [
    Library("tifffile", "PANDA's slides and other TIFFs", "tifffile", is_required=True),
    Library("cv2", "decoding and resizing", "opencv-python-headless", is_required=True),
    Library("openpyxl", ".xlsx tables", "openpyxl"),
    Library("distributed", "--scheduler", "distributed"),
    Library("h5py", "panda-kit features", "h5py"),
]


def run_checks(weights: str | None = None) -> Iterator[CheckResult]:
    """Yield the result of each check.

    Args:
        weights: The name or directory of the bundle to load; by default, the starter.
    """
    machine = f"{get_cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
    yield CheckResult(
        "panda-kit", "ok", f"{__version__}, Python {platform.python_version()}, {machine}"
    )
    # torch is imported in a worker, while this process imports the other libraries.
    worker = Worker("inference worker", DEFAULT_TIMEOUT_SECONDS)
    with ThreadPoolExecutor(1) as executor, closing(worker):
        inference_results = executor.submit(worker.call, _check_inference, weights)
        library_results = [*map(_check_library, LIBRARIES), _check_timm()]
        yield from library_results
        if all(result.state != "broken" for result in library_results):
            yield from _check_formats()
        try:
            yield from inference_results.result()
        except WorkerError as error:
            yield CheckResult("torch", "broken", f"{error}: pip install -r requirements.txt")
    yield from _check_kaggle()


def check_devices() -> Iterator[CheckResult]:
    """Report each unusable GPU, and then the devices that a run would use."""
    import torch

    from panda_kit.inference.devices import find_cuda_devices, get_device_name

    gpus, problems = find_cuda_devices()
    for problem in problems:
        yield CheckResult("device", "missing", problem)
    if gpus:
        names = " + ".join(map(get_device_name, gpus))
        yield CheckResult("device", "ok", f"{names}, torch {torch.__version__}")
        return
    message = f"CPU, torch {torch.__version__}"
    if not problems and shutil.which("nvidia-smi"):
        remedy = "install a build for its CUDA version from pytorch.org"
        yield CheckResult(
            "device", "missing", f"NVIDIA's driver is here, but torch sees no GPU: {remedy}"
        )
    elif not problems and torch.version.cuda:
        message += "; its CUDA libraries go unused, and the README says how to leave them out"
    yield CheckResult("device", "ok", message)
    if not _get_package_version("openvino"):
        yield CheckResult("openvino", "missing", "the fast CPU runtime: pip install openvino")


def _check_library(library: Library) -> CheckResult:
    try:
        module_version = import_module(library.module).__version__
    except Exception as error:  # a half-installed library can raise anything
        state: State = "broken" if library.is_required else "missing"
        message = f"for {library.purpose} ({error}): pip install {library.packages}"
        return CheckResult(library.module, state, message)
    return CheckResult(library.module, "ok", f"{module_version}, for {library.purpose}")


def _check_formats() -> Iterator[CheckResult]:
    from panda_kit.slides import list_formats  # needs the required libraries

    for slide_format in list_formats():
        if slide_format.is_available:
            yield CheckResult("format", "ok", slide_format.name)
        else:
            message = f"{slide_format.name}: {slide_format.install_command}"
            yield CheckResult("format", "missing", message)


def _check_timm() -> CheckResult:
    """Importing timm takes seconds, so only the bundle check does that, if it has to."""
    if not find_spec("timm"):
        return CheckResult("timm", "broken", "for backbones: pip install timm")
    return CheckResult("timm", "ok", f"{_get_package_version('timm')}, for backbones")


def _check_inference(weights: str | None) -> list[CheckResult]:
    """Check the devices, and load the bundle as a run would. This runs in a worker."""
    from panda_kit.bundle import open_bundle
    from panda_kit.inference.predictor import Predictor

    results = list(check_devices())
    try:
        bundle = open_bundle(weights)
        runtime = Predictor(bundle, GradingOptions()).runtime
    except KitError as error:
        return [*results, CheckResult("bundle", "broken", str(error))]
    except (ImportError, RuntimeError) as error:
        return [*results, CheckResult("bundle", "broken", summarise_error(error))]
    results.append(CheckResult("runtime", "ok", runtime.description))
    results.append(CheckResult("bundle", "ok", f"{bundle.label}, in {bundle.directory}"))
    return results


def _check_kaggle() -> Iterator[CheckResult]:
    client_version = _get_package_version("kaggle")  # importing the client would sign in
    if client_version:
        yield CheckResult("kaggle", "ok", f"client {client_version}")
    else:
        remedy = "pip install kaggle six"
        yield CheckResult("kaggle", "missing", f"for `panda-kit kaggle push`: {remedy}")
    credentials_source = find_credentials()
    if credentials_source:
        yield CheckResult("credentials", "ok", f"Kaggle's, in {credentials_source}")
    else:
        remedy = "kaggle auth login"
        yield CheckResult("credentials", "missing", f"for `panda-kit kaggle push`: {remedy}")


def _get_package_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
