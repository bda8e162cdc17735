"""What each GPU can do, from NVIDIA's data sheets. An unknown GPU gets no figure."""

import re
from collections.abc import Sequence

from tfmp.precisions import PRECISIONS

# Dense TFLOP/s with fp32 accumulation: fp32, TF32, 16-bit, fp8. The first pattern that matches wins.
_PEAKS: dict[str, tuple[float, float | None, float, float | None]] = {
    r"B200": (75, 1125, 2250, 4500),
    r"H100 PCIe": (51, 378, 756, 1513),
    r"H[12]00 NVL": (60, 417, 835, 1670),
    r"H100 80GB HBM3|H100 SXM|G?H200": (67, 495, 989, 1979),
    r"A100": (19.5, 156, 312, None),
    r"A40": (37.4, 74.8, 149.7, None),
    r"RTX A6000": (38.7, 77.4, 154.8, None),
    r"A10G": (35, 35, 70, None),
    r"A10": (31.2, 62.5, 125, None),
    r"L40S": (91.6, 183, 362, 733),
    r"L40": (90.5, 90.5, 181, 362),
    r"L4": (30.3, 60, 121, 242),
    r"V100S-PCIE": (16.4, None, 130, None),
    r"V100-PCIE": (14, None, 112, None),
    r"V100-SXM2": (15.7, None, 125, None),
    r"T4": (8.1, None, 65, None),
    r"RTX 2080 Ti": (13.4, None, 53.8, None),
    r"RTX 3090$": (35.6, 35.6, 71, None),
    r"RTX 4090$": (82.6, 82.6, 165.2, 330.3),
    r"RTX 5090$": (104.8, 104.8, 209.5, 419),
}


def accelerated_precisions(capability: tuple[int, int]) -> list[str]:
    """The precisions that run on this compute capability's tensor cores."""
    return [name for name, each in PRECISIONS.items() if each.alignment and capability >= each.first_capability]


def first_capability(precision: str) -> str:
    return ".".join(map(str, PRECISIONS[precision].first_capability))


def peak_flops(gpu_name: str, precision: str) -> float | None:
    if "MIG" in gpu_name:
        return None
    for pattern, peaks in _PEAKS.items():
        if re.search(rf"\b(?:{pattern})\b", gpu_name):
            teraflops = peaks[{"fp32": 0, "tf32": 1, "fp16": 2, "bf16": 2, "fp8": 3}[precision]]
            return teraflops * 1e12 if teraflops else None
    return None


def total_peak_flops(gpu_names: Sequence[str], precision: str) -> float | None:
    peaks = [peak for name in gpu_names if (peak := peak_flops(name, precision))]
    return sum(peaks) if peaks and len(peaks) == len(gpu_names) else None
