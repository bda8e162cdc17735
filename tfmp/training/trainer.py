"""The one training loop, for every task: it decides when to log, evaluate, save and stop, and keeps the books."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tfmp.checkpoints.manifest import Selection
from tfmp.checkpoints.store import Arrays
from tfmp.checkpoints.writer import CheckpointWriter
from tfmp.config import EarlyStopping
from tfmp.data.prefetch import Prefetcher
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines.base import State, Tensor
from tfmp.engines.importing import sparing_garbage_collection
from tfmp.errors import InputError, OutOfMemoryError, StoppedError
from tfmp.hardware.monitor import GpuMonitor, tokens_per_joule
from tfmp.hardware.nvml import GpuQuery
from tfmp.hardware.peaks import total_peak_flops
from tfmp.logs import format_duration, log, waiting_for
from tfmp.signals import stop_requests
from tfmp.training.faults import MOST_SKIPS, HangGuard, divergence
from tfmp.training.metrics.reporter import Reporter, SilentReporter
from tfmp.training.metrics.summary import describe_end, describe_step, start_fields
from tfmp.training.metrics.throughput import Baselines, Clock, Window
from tfmp.training.parallel import TrialSum, require_same_weights
from tfmp.training.plan import Plan
from tfmp.training.program import StepMetrics
from tfmp.training.step import StagedBatch, TrainingStep
from tfmp.training.task import Batch, Evaluation, Evaluator

_AGREE_EVERY = 10  # steps between asking the other hosts, not the devices, about signals
_SIGNAL_POLL_SECONDS = 0.1
_MANY_SHAPES = 5


@dataclass(frozen=True)
class Preflight:
    """What comes before the first step, and is not the trainer's own work."""

    gpu_query: GpuQuery = field(default_factory=GpuQuery)
    mixed_reason: str = ""
    checks: Callable[[], list[dict[str, Any]]] = list  # called once the replicas are known to sum
    baseline: Callable[[], Future[Any]] | None = None  # lets its timing begin, so it is called after a step
    evaluator: Evaluator | None = None  # the chief's


def train(
    plan: Plan, step: TrainingStep, preflight: Preflight, workers: ProcessGroup, profile_steps: range | None = None
) -> "Session":
    """On the chief, the caller holds the run directory's lock."""
    engine, runtime = step.engine, step.engine.runtime
    watched = runtime.replicas if runtime.device == "gpu" and plan.config.train.monitor_gpus else 0
    with (
        stop_requests() as stop,
        engine.explaining_memory_errors(step.task.remedies().out_of_memory),
        closing(GpuMonitor(preflight.gpu_query, watched)) as monitor,
    ):
        for line in describe_step(step, preflight.gpu_query, preflight.mixed_reason):
            log.info(line)
        log.info(f"Run:       {plan.run.path} ({plan.origin})")
        all_reduce_seconds, checks = _verify_sums(step, workers), preflight.checks()
        if workers.is_chief:
            plan.run.set_aside_after(plan.manifest.progress.step)
            plan.write_setup()
            with waiting_for("the frozen weights to be stored"):
                plan.manifest.base = plan.run.keep_base(step.task.base, plan.manifest.base)
        step.task.base = {}
        peak = total_peak_flops([gpu.name for gpu in engine.describe().gpus] * workers.size, runtime.precision)
        baselines = Baselines(peak, None, all_reduce_seconds)
        with closing(Session(plan, step, preflight, baselines, monitor, workers)) as session:
            fields = start_fields(step, preflight.gpu_query) | {"workers": workers.size, "checks": checks}
            session.reporter.record("start", session.step, fields)
            workers.wait_for_all()
            session.run(stop, profile_steps if workers.is_chief else None)
        if workers.is_chief:
            describe_end(step, plan, session.progress, session.clock.seconds_apart)
    return session


def _verify_sums(step: TrainingStep, workers: ProcessGroup) -> float | None:
    """Returns the seconds that a sum takes on its own. It also makes the connections that the run will need."""
    if (trial := TrialSum.of(step)) is None:
        return None
    workers.wait_for_all()
    with ThreadPoolExecutor(1, "tfmp-trial-sum") as pool:
        verifying = pool.submit(trial.verify)
        if workers.size == 1:  # or ports would stay open for longer
            step.prepare()
    seconds = verifying.result()
    if workers.size > 1 or step.engine.runtime.device == "gpu":
        workers.close_ports()
    log.info(f"Trial sum: {trial.size / 1e6:,.1f} MB of known values came out right, in {seconds * 1000:,.1f} ms")
    return seconds


class Session:
    def __init__(
        self,
        plan: Plan,
        training_step: TrainingStep,
        preflight: Preflight,
        baselines: Baselines,
        monitor: GpuMonitor,
        workers: ProcessGroup,
    ) -> None:
        self.trainer, self._task, self._engine = training_step.trainer, training_step.task, training_step.engine
        self.progress, self._settings = plan.manifest.progress.model_copy(), plan.config.train
        self.clock, self._window = Clock(), Window()
        self.writer = CheckpointWriter(plan.run, self._settings.keep_checkpoints)
        self.reporter: Reporter | SilentReporter = SilentReporter()
        if workers.is_chief:
            device, remedies = self._engine.runtime.device, self._task.remedies()
            self.reporter = Reporter(plan.run, self.progress, device, self._settings, remedies)
        self._plan, self._training_step, self._evaluator = plan, training_step, preflight.evaluator
        self._preflight, self._has_gpu_alone = preflight, threading.Event()
        self._baselines, self._monitor, self._workers = baselines, monitor, workers
        self._hangs = HangGuard(self._settings.step_timeout, self._engine.runtime, plan.run, self.writer)
        self._unsettled: list[tuple[Batch, Tensor, bool]] = []  # each with its metrics, and whether it was timed
        self._compiled: set[Any] = set()
        self._loss_scale: float | None = None
        self._weights_compared_at: int | None = None
        self._shards_collected_at: int | None = None
        self._other_shards: list[Arrays] = []
        self._until_closed = ExitStack()

    def close(self) -> None:
        with closing(self.reporter), self._until_closed:
            self.writer.wait()

    @property
    def step(self) -> int:
        return self.progress.step

    def reason_to_stop(self) -> str | None:
        return self._plan.reason_to_stop(self.progress)

    def run(self, stop: threading.Event, profile_steps: range | None) -> None:
        settings, task, progress = self._settings, self._task, self.progress
        profile_steps = _steps_that_will_run(profile_steps, self.step, settings.max_steps) if profile_steps else None
        stream = self._training_step.staged_batches(progress.cursor, range(self.step + 1, settings.max_steps + 1))
        with closing(Prefetcher(stream, self._training_step.batches_ahead)) as batches, ExitStack() as profiling:
            was_due, was_stopped = progress.is_evaluation_due, progress.stopped_by
            if was_due:
                self._wait_for_baseline(stop)
            if self._review(stop, was_due) or (was_due and self.reason_to_stop()) or progress.stopped_by != was_stopped:
                self.save()
            while not self.reason_to_stop():
                staged, starved_seconds = self._take(batches)
                if profile_steps and self.step + 1 == profile_steps.start:
                    profiling.enter_context(self._profiling())
                self.run_step(staged, starved_seconds)
                self._wait_for_baseline(stop)
                step, is_stopping, is_last = self.step, stop.is_set(), bool(self.reason_to_stop())
                if self._workers.size > 1:
                    is_stopping = step % _AGREE_EVERY == 0 and any(self._workers.gather(is_stopping))
                if profile_steps and step == profile_steps[-1]:
                    profiling.close()

                evaluates = self._plan.evaluates and (self._is_evaluation_scheduled() or is_last)
                if step % settings.log_every == 0 or is_last or is_stopping or (task.hooks and self._ends_epoch()):
                    self._log_window()
                is_best = self._review(stop, evaluates)
                if step % settings.save_every == 0 or is_best or is_stopping or self.reason_to_stop():
                    self.save()
                if is_stopping and not self.reason_to_stop():
                    log.info(f"Stopping at step {step:,} on a signal; saving")
                    raise self._stopped()
            if profile_steps and self.step < profile_steps.start:
                log.warning(f"--profile_steps saved no trace, as the run ended at step {self.step:,}.")

    def run_step(self, staged: StagedBatch, starved_seconds: float) -> None:
        """Only a step that compiles, and the second, which shows how long one takes, wait for the device."""
        if self._task.hooks and self._ends_epoch():
            with self._pause("callbacks"):
                self._task.hooks.before_step(self.trainer, self.progress)
        if staged.shapes not in self._compiled:
            self._compile_and_run(staged)
            return
        self._hangs.note_queued()
        with self._hangs.watching():
            self._queue(staged, is_timed=True)
        self._window.add_timing(staged.batch, starved_seconds)
        if self._hangs.step_seconds is None:
            self._settle()
        self.writer.poll()

    def _queue(self, staged: StagedBatch, is_timed: bool) -> None:
        self._unsettled.append((staged.batch, self.trainer.step(staged.on_device), is_timed))
        self.progress.step += 1
        self.progress.cursor = staged.batch.cursor

    def _compile_and_run(self, staged: StagedBatch) -> None:
        self._compiled.add(staged.shapes)
        with self._pause("compiling"), waiting_for("the training step to compile"):
            if (is_first := len(self._compiled) == 1) and self._evaluator:
                self._until_closed.enter_context(self._evaluator.precompiling(self._has_gpu_alone))
            self._queue(staged, is_timed=False)
            if is_first:
                self._until_closed.enter_context(sparing_garbage_collection())
            self._workers.wait_for_all()  # another worker may still be compiling
            self._settle()
            seconds, why = self.clock.seconds_so_far(), "" if is_first else ", for a batch of another shape"
            log.info(f"Compiled and ran step {self.step:,} in {format_duration(seconds)}{why}")
        if is_first:
            self.clock.lap()
        if len(self._compiled) == _MANY_SHAPES:
            log.warning("The step is compiled anew for each shape of batch. Pad the batches to one length, or a few.")

    def _wait_for_baseline(self, stop: threading.Event) -> None:
        if self._preflight.baseline and not self._has_gpu_alone.is_set():
            with self._pause("compiling"):
                timing = self._preflight.baseline()
                while wait([timing], _SIGNAL_POLL_SECONDS).not_done and not stop.is_set():
                    pass
            if timing.done() and (baseline := timing.result()):
                self._baselines = replace(self._baselines, fp32_step_seconds=baseline["step_seconds"])
                self.reporter.record("baseline", self._plan.manifest.progress.step, baseline)
        self._has_gpu_alone.set()

    def _take(self, batches: Prefetcher[StagedBatch]) -> tuple[StagedBatch, float]:
        """A copy to the device waits for the queued steps, so a hang can show here. Slow input is none."""
        try:
            with self._hangs.watching() as limit:

                def is_busy() -> bool:
                    if not (answer := self.trainer.is_busy()):
                        limit.restart()
                    return answer

                staged, starved_seconds = batches.take(is_busy)
        except InputError:  # bad data must not cost the steps since the last checkpoint
            if self._compiled and self._workers.size == 1:
                self.save()
            raise
        assert staged is not None
        return staged, starved_seconds

    def _settle(self) -> None:
        """Waits for the queued steps and books their outcomes."""
        unsettled, self._unsettled = self._unsettled, []
        vectors = []
        for _, queued, _ in unsettled:  # each while the later steps still run
            with self._hangs.watching():
                vectors.append(self._engine.fetch(queued).tolist())
        self._hangs.note_settled()
        may_skip, first = MOST_SKIPS.get(self._engine.runtime.precision, 1), self.step - len(vectors) + 1
        for step, ((batch, _, is_timed), vector) in enumerate(zip(unsettled, vectors, strict=True), first):
            metrics = StepMetrics(*vector[: len(StepMetrics._fields)])
            self._window.sum_waits += vector[len(metrics) :] if is_timed else []
            self._window.add_outcome(batch, metrics.loss, metrics.grad_norm, bool(metrics.is_finite))
            self._loss_scale = metrics.loss_scale
            self.progress.skipped_in_a_row = 0 if metrics.is_finite else self.progress.skipped_in_a_row + 1
            if self.progress.skipped_in_a_row >= may_skip:
                self.writer.wait()
                raise divergence(self._training_step, step, batch, metrics.loss_scale, self._plan.run.steps())

    def _log_window(self) -> None:
        self._settle()
        seconds, readings, progress = self.clock.lap(), self._monitor.read(), self.progress
        event, self._window = self._window.summary(seconds, self._baselines), Window()
        event |= self._task.logged(self.trainer, self.step)
        self.clock.lap()
        self._monitor.restart()
        progress.training_seconds += seconds
        rate, to_last_epoch = event["steps_per_s"], self._task.steps_to_last_epoch(progress.cursor)
        steps_left = min(self._settings.max_steps - self.step, math.inf if to_last_epoch is None else to_last_epoch)
        if "tokens_per_s" in event:
            event["tokens_per_joule"] = tokens_per_joule(event["tokens_per_s"], readings)
        event |= {
            "loss_scale": self._loss_scale if self._engine.runtime.precision == "fp16" else None,
            "gpus": [asdict(reading) for reading in readings] if readings and rate else None,
            "peak_memory": self._engine.peak_memory(),
            "epoch": progress.cursor.epoch,
            "training_seconds": progress.training_seconds,
            "seconds_left": steps_left / rate if rate else None,
            "seconds_apart": dict(self.clock.seconds_apart),
        }
        self.reporter.train(self.step, event)
        if self.step - event["steps"] == self._plan.manifest.progress.step:  # a fault should show early
            self._compare_weights()

    def _ends_epoch(self) -> bool:
        return self.progress.cursor.block == self.progress.cursor.row == 0

    def _is_evaluation_scheduled(self) -> bool:
        return self.step % self._settings.eval_every == 0 or (self._task.evaluates_each_epoch and self._ends_epoch())

    def _review(self, stop: threading.Event, evaluates: bool) -> bool:
        """Evaluates, and calls the task's hooks. Returns whether this step is the best so far."""
        evaluation = None
        try:
            if evaluates:
                evaluation = self._evaluate(stop)
            if self._task.hooks and self._ends_epoch():
                with self._pause("callbacks"):
                    self._task.hooks.after_step(self.trainer, self.progress, evaluation)
        except InputError as error:  # it must not cost the steps since the last checkpoint
            # After lack of memory, a restart would fail here again before it trained.
            self.progress.is_evaluation_due = evaluates and not isinstance(error, OutOfMemoryError)
            if self._workers.is_chief:
                self._save_on_chief()
            raise
        return evaluates and self.progress.selection.best_step == self.step

    def _evaluate(self, stop: threading.Event) -> Evaluation:
        """The chief evaluates, and all take its score."""
        self._prepare_to_save()  # a signal may have the chief save in the midst of it
        progress, step = self.progress, self.step
        progress.is_evaluation_due = True
        with self._pause("evaluating"), waiting_for("the evaluation"):
            evaluation = self._workers.from_chief(self._evaluator and self._evaluate_and_heed(self._evaluator, stop))
            progress.is_evaluation_due = False
            if step:
                # An evaluation at an odd last step uses no patience, so a run that is extended stays the same run.
                patience = self._settings.early_stopping if self._is_evaluation_scheduled() else None
                progress.selection = with_score(progress.selection, step, evaluation["score"], patience)
            else:  # which has no checkpoint, so it cannot be the best
                progress.selection = progress.selection.model_copy(update={"at_start": evaluation["by_set"]})
            best, seconds = progress.selection.best_step, self.clock.seconds_so_far()
            timing = {"seconds": seconds, "training_seconds": progress.training_seconds}
            self.reporter.record("eval", step, evaluation["fields"] | timing | {"is_best": best == step})
            note = "before training" if not step else "best so far" if best == step else f"the best is step {best}"
            first, *others = evaluation["lines"]
            for line in (f"{first} | {note} | took {format_duration(seconds)}", *others):
                log.info(f"eval {step} | {line}")
        return evaluation

    def _evaluate_and_heed(self, evaluator: Evaluator, stop: threading.Event) -> Evaluation:
        """In a thread, since compiling or one batch can outlast a scheduler's patience. A signal saves at once."""
        abandoned, before = threading.Event(), self.progress.selection.at_start if self.step else {}
        with ThreadPoolExecutor(1, "tfmp-evaluation") as pool:
            evaluation = pool.submit(evaluator.evaluate, before, abandoned)
            try:
                while not (evaluation.done() or stop.is_set()):
                    wait([evaluation], _SIGNAL_POLL_SECONDS)
                if evaluation.done():
                    return evaluation.result()
                self._save_on_chief()
                self.writer.wait()
                if self._workers.size > 1:  # the others are waiting for the results, and all stop together
                    return evaluation.result()
                raise self._stopped()
            finally:
                abandoned.set()

    def _stopped(self) -> StoppedError:
        return StoppedError(f"Saved step {self.step:,}. Run the same command to go on.")

    def save(self) -> None:
        """Stalls training only to copy the state to the host."""
        self._prepare_to_save()
        with self._pause("saving"):
            if self._workers.is_chief:
                self._save_on_chief()
            self._workers.wait_for_all()  # here, since an all-reduce may time out

    def _save_on_chief(self) -> None:
        changes: dict[str, Any] = {"progress": self.progress.model_copy(), "precision": self._engine.runtime.precision}
        changes["is_scheduled"] = self.step % self._settings.save_every == 0 or bool(self.reason_to_stop())
        step, hooks, stalled = self.step, self._task.hooks, 0.0

        def read_state() -> State:
            return self._training_step.read_state(self._other_shards) | (hooks.state() if hooks else {})

        def report(seconds: float) -> None:
            folder = self._plan.run.step_folder(step).relative_to(self._plan.run.path)
            fields = {"path": str(folder), "stall_seconds": stalled, "seconds": seconds}
            self.reporter.record("checkpoint", step, fields)
            log.info(f"Saved {folder}: training paused {stalled:.1f} s, writing took {seconds:.1f} s")

        self.writer.save(self._plan.manifest.model_copy(update=changes), read_state, report)
        stalled = self.clock.seconds_so_far()

    def _prepare_to_save(self) -> None:
        """The part that needs every worker."""
        self._compare_weights()
        if self._settings.shard_optimizer and self._workers.size > 1 and self._shards_collected_at != self.step:
            with self._pause("saving"):
                self._other_shards = []  # first, so that the host never holds the old and the new
                self._other_shards = self._workers.collect(self.trainer.read_shards())
            self._shards_collected_at = self.step

    def _compare_weights(self) -> None:
        if self._engine.runtime.all_replicas > 1 and self._weights_compared_at != self.step:
            with self._pause("comparing replicas"):
                require_same_weights(self._training_step, self._workers, self.step)
            self._weights_compared_at = self.step

    @contextmanager
    def _profiling(self) -> Iterator[None]:
        folder = self._plan.run.path / "profile"
        tracing = self._engine.tracing(folder)
        with self._pause("profiling"):
            tracing.__enter__()
        try:
            yield
            self._settle()
        finally:
            with self.clock.stopped_for("profiling"):
                tracing.__exit__(None, None, None)
            self._monitor.restart()
        log.info(f"Saved a trace in {folder}")

    @contextmanager
    def _pause(self, activity: str) -> Iterator[None]:
        self._settle()
        with self.clock.stopped_for(activity):
            yield
        self._monitor.restart()


def with_score(selection: Selection, step: int, score: float, patience: EarlyStopping | None) -> Selection:
    updated = selection.model_copy()
    if math.isfinite(score) and (updated.best_score is None or score > updated.best_score):
        updated.best_step, updated.best_score = step, score
    if patience:
        to_beat = -math.inf if updated.score_to_beat is None else updated.score_to_beat
        if score > to_beat + patience.min_improvement:
            updated.score_to_beat, updated.evaluations_without_gain = score, 0
        else:
            updated.evaluations_without_gain += 1
    return updated


def _steps_that_will_run(asked: range, done: int, last: int) -> range:
    steps = range(max(asked.start, done + 1), min(asked.stop, last + 1))
    if steps != asked:
        outcome = f"the trace has steps {steps[0]:,} to {steps[-1]:,}" if steps else "there will be no trace"
        log.warning(
            f"--profile_steps is {asked[0]}:{asked[-1]}, and this runs steps {done + 1:,} to {last:,}, so {outcome}."
        )
    return steps
