"""Proves that replicas work: they sum known values by the step's own path, and their weights stay the same."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from keras import ops

from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines.base import LOSS, CompilerOptions, Engine, Group, Layout, Shape, State, Tensor
from tfmp.engines.interconnect import SET_UP_SECONDS, interconnect_remedy
from tfmp.engines.summing import ITEM_BYTES, Buckets
from tfmp.errors import HardwareError
from tfmp.logs import waiting_for
from tfmp.training.step import TrainingStep
from tfmp.watchdog import time_limit

_PERIOD = 8191  # a prime, so that a piece which lands in the wrong place shows
_TERMS, _LARGEST_TERM = 8, 32  # whole numbers up to their product are exact in bfloat16, in any order of adding
_ROUNDS = 3


class KnownSums:
    """A `Program`. Its batch is one replica's values and its scalars their sums, both repeated to fill the buckets."""

    def __init__(self, layout: Sequence[tuple[str, int]], replicas: int) -> None:
        self._layout = {str(number): bucket for number, bucket in enumerate(reversed(layout))}
        self._replicas = replicas

    def compiler_options(self, shapes: Sequence[Shape]) -> CompilerOptions:
        return {}

    def differentiated(self, state: State) -> Group:
        return {name: ops.zeros((length,), "float32") for name, (_, length) in self._layout.items()}

    def summed(self) -> Layout:
        return {LOSS: ((), "float32")} | {name: ((length,), dtype) for name, (dtype, length) in self._layout.items()}

    def loss(self, weights: Group, state: State, values: Tensor, scalars: Tensor) -> tuple[Tensor, Group]:
        return 1 + sum(ops.sum(weight * self._repeated(values, name)) for name, weight in weights.items()), {}

    def update(self, state: State, sums: Group, scalars: Tensor) -> tuple[State, Tensor]:
        pairs = [(sums[LOSS], float(self._replicas)), *((sums[n], self._repeated(scalars, n)) for n in self._layout)]
        wrong = sum(ops.sum(ops.cast(ops.not_equal(got, wanted), "float32")) for got, wanted in pairs)
        return {"counts": {"wrong": state["counts"]["wrong"] + wrong}}, ops.stack([wrong])

    def _repeated(self, values: Tensor, name: str) -> Tensor:
        """From a different start for each bucket, so that two which are swapped show."""
        start, stop = int(name), int(name) + self._layout[name][1]
        return ops.tile(values, [-(-stop // _PERIOD)])[start:stop]


class TrialSum:
    def __init__(self, engine: Engine, layout: Sequence[tuple[str, int]], step_timeout: float) -> None:
        runtime = engine.runtime
        self.size = sum(ITEM_BYTES[dtype] * length for dtype, length in layout)
        self._engine, self._limit = engine, step_timeout + SET_UP_SECONDS
        state = {"counts": {"wrong": np.zeros((), np.float32)}}
        self._trainer = engine.trainer(KnownSums(layout, runtime.all_replicas), state)
        values, first = _values(runtime.all_replicas), runtime.replicas * (runtime.peers.index if runtime.peers else 0)
        own = values[first : first + runtime.replicas, None]
        self._staged = self._trainer.stage([own.astype(np.float32)], values.sum(axis=0).astype(np.float32))
        self._trainer.prepare(self._staged)  # here, so that another thread can verify while this one traces

    @classmethod
    def of(cls, step: TrainingStep) -> "TrialSum | None":
        """As large as that step's sum. None for a single replica."""
        sizes, timeout = Buckets(step.program.summed()).sizes(), step.task.config.train.step_timeout
        return cls(step.engine, sizes, timeout) if step.engine.runtime.all_replicas > 1 else None

    def verify(self) -> float:
        """Every worker calls it. Returns the seconds that the sum takes, with nothing else to do."""
        engine, trainer, seconds = self._engine, self._trainer, []
        never_arrived = functools.partial(self._failure, f"did not arrive within {self._limit:g} s")
        try:
            with time_limit(self._limit, never_arrived) as limit, waiting_for("a trial sum over the replicas"):
                for _ in range(_ROUNDS):
                    began = time.perf_counter()
                    engine.fetch(trainer.step(self._staged))
                    seconds.append(time.perf_counter() - began)
                    limit.restart()
                counts = engine.fetch([trainer.group("counts", replica) for replica in range(engine.runtime.replicas)])
        except Exception as error:
            causes = [line.strip() for line in str(error).splitlines() if "nccl" in line.lower()]
            if not causes or engine.is_out_of_memory(error):
                raise
            raise self._failure(f"failed: {causes[-1][:500]}") from error
        if wrong := [f"{engine.runtime.device.upper()}:{n}" for n, count in enumerate(counts) if count["wrong"]]:
            raise self._failure(f"came out wrong on {', '.join(wrong)}, as the gradients would")
        return min(seconds)

    def _failure(self, what: str) -> HardwareError:
        return HardwareError(f"A trial sum over the replicas {what}. {interconnect_remedy(self._engine.runtime)}")


def _values(replicas: int) -> np.ndarray:
    """[replicas, period], the same on every worker. At each place, only a few neighbouring replicas have any."""
    values = np.random.default_rng(0).integers(1, _LARGEST_TERM + 1, (replicas, _PERIOD), np.int32)
    return values * (np.add.outer(np.arange(replicas), np.arange(_PERIOD)) % replicas < _TERMS)


def require_same_weights(training_step: TrainingStep, process_group: ProcessGroup, step: int) -> None:
    """Every worker calls it, between steps."""
    runtime = training_step.engine.runtime
    with ThreadPoolExecutor() as pool:
        own = list(pool.map(functools.partial(_fingerprints, training_step), range(runtime.replicas)))
    ours, *others = (replica for worker in process_group.gather(own) for replica in worker)
    for name in ours if process_group.is_chief else ():
        allowed = ours[name][0] * training_step.task.drift_tolerance(name)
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
        weight = np.ravel(training_step.engine.fetch(tensor)).astype(np.float32, copy=False)
        fingerprints[name] = [float(np.sqrt(np.square(weight).sum())), float(weight.sum())]
    return fingerprints
