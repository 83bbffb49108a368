"""Options that decide how a bundle runs."""

from dataclasses import dataclass
from typing import Literal

RuntimeName = Literal["auto", "torch", "openvino"]
Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True)
class GradingOptions:
    """How to run a bundle.

    Attributes:
        device: "auto", "cpu", "cuda" for every GPU, or "cuda:N" for one.
        runtime: The library that runs the backbones.
        precision: The floating-point format of the backbones. "auto" is fp16 on a GPU and fp32
            on the CPU.
        fast: Stop a slide's passes once more of them are unlikely to change its grade.
        quality_control: Leave out unusable tissue, and withhold a grade that is unreliable.
        per_core: Run the networks again on each core if the bundle has no tile model.
        expected_slide_count: How many slides will be graded. A GPU runtime compiles its networks
            only for a run that is long enough to repay that.
    """

    device: str = "auto"
    runtime: RuntimeName = "auto"
    precision: Precision = "auto"
    fast: bool = False
    quality_control: bool = True
    per_core: bool = False
    expected_slide_count: int = 1
