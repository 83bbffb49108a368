"""Runtimes execute backbones: torch on GPUs or the CPU, and OpenVINO on the CPU."""

from importlib.util import find_spec

import torch

from panda_kit.errors import KitError
from panda_kit.inference.devices import select_devices
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.runtimes.base import ProgressCallback, Runtime, ignore_progress
from panda_kit.inference.runtimes.torch_runtime import TorchRuntime

__all__ = ["Runtime", "create_runtime", "resolve_devices"]

RUNTIME_NAMES = "auto", "torch", "openvino"
PRECISIONS = "auto", "fp32", "bf16"
FAST_PASS_FRACTION = 0.15  # of the planned passes, that `--fast` typically runs


def create_runtime(
    options: GradingOptions, on_progress: ProgressCallback = ignore_progress
) -> Runtime:
    """Use the usable GPUs if there are any, else OpenVINO if installed, else torch on the CPU.

    The precision "auto" is fp16 on a GPU and fp32 on the CPU.

    Raises:
        KitError: An option is unknown, or this machine cannot satisfy it.
    """
    devices = resolve_devices(options)
    is_cpu = devices[0].type == "cpu"
    if is_cpu and options.runtime != "torch" and find_spec("openvino"):
        from panda_kit.inference.runtimes.openvino_runtime import OpenVinoRuntime

        use_bf16 = options.precision == "bf16"
        allow_fallback = options.runtime == "auto"
        return OpenVinoRuntime(use_bf16, allow_fallback, on_progress)
    use_fp16 = options.precision == "auto" and not is_cpu
    fusion = None
    if use_fp16 and options.expected_slide_count > 1:
        from panda_kit.inference.runtimes.fused.selection import FusionSelector

        pass_fraction = FAST_PASS_FRACTION if options.fast else 1
        fusion = FusionSelector(options.expected_slide_count * pass_fraction / len(devices))
    return TorchRuntime(devices, use_fp16, on_progress, fusion)


def resolve_devices(options: GradingOptions) -> list[torch.device]:
    """Validate the runtime, precision and device of `options`, and return the devices to use."""
    _validate_choice("runtime", options.runtime, RUNTIME_NAMES)
    _validate_choice("precision", options.precision, PRECISIONS)
    if options.precision == "bf16":
        _check_openvino_usable(options, "precision bf16")
    elif options.runtime == "openvino":
        _check_openvino_usable(options, "runtime openvino")
    else:
        return select_devices(options.device)
    return [torch.device("cpu")]


def _validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise KitError(f"{name} {value}: choose {', '.join(choices[:-1])} or {choices[-1]}")


def _check_openvino_usable(options: GradingOptions, setting: str) -> None:
    if options.runtime == "torch":
        raise KitError(f"{setting} needs runtime auto or openvino, got torch")
    if options.device not in ("auto", "cpu"):
        raise KitError(f"{setting} needs device auto or cpu, got {options.device}")
    if not find_spec("openvino"):
        raise KitError(f"{setting} needs OpenVINO: pip install openvino")
