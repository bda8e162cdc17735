"""The step checks, for a function of the user's own."""

from collections.abc import Callable
from typing import Any

from tfmp.diagnostics.checks.check_step import check_dtypes, check_eligible, check_observed, check_step_placement
from tfmp.diagnostics.checks.profile import profile
from tfmp.diagnostics.checks.verdict import Check, CheckReport
from tfmp.engines import Runtime, open_engine
from tfmp.engines.opening import as_guest, choose_backend, loaded_backend
from tfmp.engines.remedies import cuda_remedy
from tfmp.engines.runtime import ENGINE_NAMES
from tfmp.errors import HardwareError, InputError
from tfmp.hardware.peaks import accelerated_precisions

_TRACED_CALLS = 3


def check_step(
    step: Callable[..., Any], *arguments: Any, device: str = "gpu", backend: str | None = None
) -> CheckReport:
    """Checks where the matmuls and convolutions of `step(*arguments)` run, in which dtype, and whether on tensor cores.

    `step` must be traceable (by `tf.function` or `jax.jit`) and return a tensor or a nest of them. It is
    run up to five times, with the framework's settings as they are. `backend` defaults to Keras's.
    """
    with as_guest():
        backend = backend or loaded_backend() or choose_backend(None)
    if device not in ("gpu", "cpu") or backend not in ENGINE_NAMES:
        raise InputError(f"check_step takes device gpu or cpu, and backend tensorflow or jax; not {device}, {backend}.")
    try:
        with as_guest():
            engine = open_engine(Runtime(backend, device), configure=False)
    except HardwareError as error:
        return CheckReport([Check("gpu", "fail", str(error), cuda_remedy(backend))])
    compiled = engine.compile(step, replica=None)
    inspection = engine.inspect(compiled, arguments)
    gpus = engine.describe().gpus
    capability = gpus[0].capability if gpus else None
    tf32 = engine.tf32_is_on() and capability is not None and "tf32" in accelerated_precisions(capability)
    used = {placement.device for placement in inspection.placements if placement.device.startswith(device.upper())}
    eligible = check_eligible(inspection, tf32, capability, None)

    def run(calls: int) -> None:
        for _ in range(calls):
            result = compiled(*arguments)
        engine.wait_for(result)

    traced = None
    if gpus and used:
        run(1)
        traced = profile(engine, lambda: run(_TRACED_CALLS), engine.optimized_hlo(compiled, arguments))
    return CheckReport(
        [
            check_step_placement(inspection, sorted(used) or [f"{device.upper()}:0"]),
            check_dtypes(inspection, None, tf32),
            eligible,
            check_observed(traced, capability, eligible.status != "skipped" or not inspection.matmuls, None),
        ]
    )
