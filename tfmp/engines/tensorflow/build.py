"""Which CUDA, cuDNN and GPUs this TensorFlow was built for."""

import re
from pathlib import Path

import tensorflow as tf


def cuda_build() -> tuple[dict[str, str], list[str]]:
    """The libraries' versions, and targets such as sm_80. TensorFlow 2.22 states them in a header only."""
    build, defined = tf.sysconfig.get_build_info(), _header_definitions()
    versions = {
        "CUDA": build.get("cuda_version") or defined.get("TF_CUDA_VERSION"),
        "cuDNN": build.get("cudnn_version") or defined.get("TF_CUDNN_VERSION"),
    }
    capabilities = re.findall(r"\d+", defined.get("TF_CUDA_COMPUTE_CAPABILITIES", ""))
    # The header does not say which targets come with PTX. In TensorFlow's wheels the newest does.
    targets = [f"sm_{number}" for number in capabilities] + [f"compute_{number}" for number in capabilities[-1:]]
    known = {name: str(version) for name, version in versions.items() if version}
    return known, list(build.get("cuda_compute_capabilities") or targets)


def _header_definitions() -> dict[str, str]:
    header = Path(tf.sysconfig.get_include()) / "third_party/gpus/cuda/cuda_config.h"
    text = header.read_text() if header.exists() else ""
    return {name: value.strip('" ') for name, value in re.findall(r"^#define (\w+) (.+)$", text, re.MULTILINE)}
