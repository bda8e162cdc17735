"""The environment variables of a process that is tfmp's own, and of one that is not."""

import os
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager


def set_up_environment(variables: MutableMapping[str, str]) -> None:
    variables.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number GPUs as nvidia-smi and NVML do
    variables.pop("TF_USE_LEGACY_KERAS", None)  # some containers set it, and tfmp uses Keras 3
    if not variables.get(
        "TFMP_FRAMEWORK_LOGS"
    ):  # at the usual 2, XLA logs a harmless error for every step of every GPU
        variables["TF_CPP_MIN_LOG_LEVEL"] = "3"


@contextmanager
def restoring_environment(*names: str) -> Iterator[None]:
    """For loading a framework inside someone else's program, which reads these once as it starts."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
