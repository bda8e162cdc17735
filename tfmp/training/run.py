"""Carries out a plan, from its first step to the last checkpoint."""

from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import tfmp
from tfmp.data.stream import BatchShape
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines.base import Engine
from tfmp.hardware.monitor import GpuMonitor
from tfmp.hardware.nvml import GpuQuery
from tfmp.hardware.peaks import total_peak_flops
from tfmp.logs import format_duration, format_gib, log
from tfmp.signals import stop_requests
from tfmp.training.loop import run_loop
from tfmp.training.metrics.summary import describe_step
from tfmp.training.metrics.throughput import Baselines
from tfmp.training.plan import Plan
from tfmp.training.session import Session
from tfmp.training.step.program import TrainingStep


@dataclass(frozen=True)
class Preflight:
    """What was learnt before the first step."""

    shape: BatchShape
    gpu_query: GpuQuery = field(default_factory=GpuQuery)
    mixed_reason: str = ""
    checks: list[dict[str, Any]] = field(default_factory=list)
    baseline: dict[str, Any] | None = None


def train(
    plan: Plan,
    step: TrainingStep,
    preflight: Preflight,
    process_group: ProcessGroup,
    profile_steps: range | None = None,
) -> Session:
    """On the chief, the caller holds the run directory's lock."""
    engine, config, shape = step.engine, plan.config, preflight.shape
    runtime = engine.runtime
    watched = runtime.replicas if runtime.device == "gpu" and config.train.monitor_gpus else 0
    with (
        stop_requests() as stop,
        engine.explaining_memory_errors(shape.memory_remedy),
        closing(GpuMonitor(preflight.gpu_query, watched)) as monitor,
    ):
        for line in describe_step(step, preflight.gpu_query, preflight.mixed_reason):
            log.info(line)
        log.info(f"Batch:     {shape}")
        log.info(f"Run:       {plan.run.path} ({plan.origin})")
        all_reduce_seconds = _verify_sums(step, process_group)
        if process_group.is_chief:
            plan.run.set_aside_after(plan.manifest.progress.step)
            plan.run.write_setup(config, plan.tokenizers)

        peak = total_peak_flops([gpu.name for gpu in engine.describe().gpus] * process_group.size, runtime.precision)
        fp32_seconds = preflight.baseline["step_seconds"] if preflight.baseline else None
        baselines = Baselines(shape.total_tokens, step.flops, peak, fp32_seconds, all_reduce_seconds)
        session = Session(plan, step, shape, baselines, monitor, process_group)
        with closing(session.reporter):
            _record_start(session, step, preflight)
            process_group.wait_for_all()
            try:
                run_loop(session, stop, profile_steps if process_group.is_chief else None)
            finally:
                session.writer.wait()
        if process_group.is_chief:
            _finish(session, plan, engine)
    return session


def _verify_sums(step: TrainingStep, process_group: ProcessGroup) -> float | None:
    """Returns the seconds that a sum takes on its own. It also makes the connections that the run will need."""
    if (trial := step.trial_sum()) is None:
        return None
    process_group.wait_for_all()
    seconds = trial.verify()
    if process_group.size > 1 or step.engine.runtime.device == "gpu":
        process_group.close_ports()
    log.info(f"Trial sum: {trial.size / 1e6:,.1f} MB of known values came out right, in {seconds * 1000:,.1f} ms")
    return seconds


def _record_start(session: Session, step: TrainingStep, preflight: Preflight) -> None:
    engine = step.engine
    facts = engine.describe()
    fields = {
        "tfmp": tfmp.__version__,
        "backend": engine.runtime.backend,
        "device": engine.runtime.device,
        "precision": engine.runtime.precision,
        "tf32": engine.tf32_is_on(),
        "xla": engine.runtime.trains_with_xla,
        "kernels": str(step.kernel_choice),
        "versions": facts.versions,
        "gpu_names": [gpu.name for gpu in facts.gpus],
        "workers": session.process_group.size,
        "driver": preflight.gpu_query.driver,
        "batch": asdict(preflight.shape) | {"tokens": preflight.shape.total_tokens},
        "checks": preflight.checks,
    }
    session.reporter.record("start", session.step, fields)
    if preflight.baseline:
        session.reporter.record("baseline", session.step, preflight.baseline)


def _finish(session: Session, plan: Plan, engine: Engine) -> None:
    times = {"training": session.progress.training_seconds} | session.clock.seconds_apart
    spent = ", ".join(f"{activity} {format_duration(seconds)}" for activity, seconds in times.items())
    memory = f"; peak memory {format_gib(peak)}" if (peak := engine.peak_memory()) else ""
    _warn_of_no_gain(session, plan)
    log.info(f"Finished at step {session.step:,}: {session.reason_to_stop()}. Time: {spent}{memory}")


def _warn_of_no_gain(session: Session, plan: Plan) -> None:
    selection, metric = session.progress.selection, plan.config.train.eval_metric
    before = selection.at_start.get(plan.eval_sets[0].digest, {}).get(metric) if plan.eval_sets else None
    if before is not None and selection.best_score is not None:
        best = -selection.best_score if metric == "loss" else selection.best_score
        if best > before if metric == "loss" else best < before:
            log.warning(
                f"No checkpoint is as good as the model was before training: the best {metric} is {best:.2f}, "
                f"against {before:.2f} at step 0. Try a lower `optimizer.learning_rate`."
            )
