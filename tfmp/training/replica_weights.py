"""Checks that every replica still has the same weights."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines.interconnect import interconnect_remedy
from tfmp.errors import HardwareError
from tfmp.training.step.program import TrainingStep

# Of a weight's norm. Each replica may be compiled to other kernels, whose rounding differs; Muon's is in 16 bits.
_TOLERANCE, _MUON_TOLERANCE = 1e-3, 0.1


def require_same_weights(training_step: TrainingStep, process_group: ProcessGroup, step: int) -> None:
    """Every worker calls it, between steps."""
    runtime, program = training_step.engine.runtime, training_step.program
    with ThreadPoolExecutor() as pool:
        own = list(pool.map(functools.partial(_fingerprints, training_step), range(runtime.replicas)))
    ours, *others = (replica for worker in process_group.gather(own) for replica in worker)
    by_muon = program.config.optimizer.name == "muon"
    for name, spec in program.model.weight_specs().items() if process_group.is_chief else ():
        allowed = ours[name][0] * (_MUON_TOLERANCE if by_muon and spec.is_dense_matrix else _TOLERANCE)
        for replica, theirs in enumerate(others, 1):
            if not np.allclose(theirs[name], ours[name], rtol=0, atol=allowed):
                worker, device = divmod(replica, runtime.replicas)
                place = f"{runtime.device.upper()}:{device}" + (f" of worker {worker}" if runtime.peers else "")
                raise HardwareError(
                    f"At step {step:,}, {name} on {place} is no longer what the first replica has, so a device or a "
                    "link has corrupted it. This step is not saved, and the same command goes on from the last "
                    f"checkpoint. {interconnect_remedy(runtime)}"
                )
    process_group.wait_for_all()


def _fingerprints(training_step: TrainingStep, replica: int) -> dict[str, list[float]]:
    """Each weight's norm and sum. They are taken on the host, which needs no compiling and trusts no GPU."""
    fingerprints = {}
    for name, tensor in training_step.trainer.group("weights", replica).items():
        weight = np.ravel(training_step.engine.fetch(tensor))
        fingerprints[name] = [float(np.sqrt(np.square(weight).sum())), float(weight.sum())]
    return fingerprints
