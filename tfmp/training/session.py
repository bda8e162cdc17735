"""A run in progress: the things that the loop asks for, and the books that they keep."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from tfmp.checkpoints.writer import CheckpointWriter
from tfmp.data.prefetch import Prefetcher
from tfmp.data.stream import Batch, BatchShape, RowStream
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines.base import Tensor
from tfmp.errors import StoppedError
from tfmp.hardware.monitor import GpuMonitor, tokens_per_joule
from tfmp.logs import format_duration, log, waiting_for
from tfmp.tasks.seq2seq.validation import Validator, evaluation_lines, event_fields, scores_at_start, updated_selection
from tfmp.training.divergence import MOST_SKIPS, divergence
from tfmp.training.hangs import HangGuard
from tfmp.training.metrics.events import TrainEvent
from tfmp.training.metrics.reporter import Reporter, SilentReporter
from tfmp.training.metrics.throughput import Baselines, Clock, Window, sparing_garbage_collection
from tfmp.training.optimizers import StepMetrics
from tfmp.training.plan import Plan
from tfmp.training.replica_weights import require_same_weights
from tfmp.training.step.program import StagedBatch, TrainingStep
from tfmp.training.step.schedule import learning_rate

_SIGNAL_POLL_SECONDS = 0.1


class Session:
    def __init__(
        self,
        plan: Plan,
        training_step: TrainingStep,
        shape: BatchShape,
        baselines: Baselines,
        monitor: GpuMonitor,
        process_group: ProcessGroup,
    ) -> None:
        self.process_group = process_group
        self.config = plan.config
        self.trainer = training_step.trainer
        self.progress = plan.manifest.progress.model_copy()
        self.clock = Clock()
        self.writer = CheckpointWriter(plan.run, self.config.train.keep_checkpoints)
        self.evaluates = bool(plan.eval_sets)
        self.validator = None
        if plan.eval_sets and process_group.is_chief:
            self.validator = Validator(self.config, plan.eval_sets, plan.tokenizers, training_step, shape.batch_tokens)
        self._engine = training_step.engine
        self.reporter: Reporter | SilentReporter = SilentReporter()
        if process_group.is_chief:
            device, train = self._engine.runtime.device, self.config.train
            self.reporter = Reporter(plan.run, self.progress, device, train.reduce_in_16_bits, train.report_to)
        self._plan, self._training_step, self._shape = plan, training_step, shape
        self._baselines, self._monitor = baselines, monitor
        self._window = Window()
        self._unsettled: list[tuple[Batch, Tensor]] = []
        self._loss_scale: float | None = None
        self._until_closed = ExitStack()
        self._hangs = HangGuard(self.config.train.step_timeout, self._engine.runtime, plan.run, self.writer)
        self._weights_compared_at: int | None = None

    def close(self) -> None:
        self._until_closed.close()

    @property
    def step(self) -> int:
        return self.progress.step

    def batches(self) -> Iterator[StagedBatch]:
        stream = RowStream(self._plan.dataset, self.config.seed, self.progress.cursor, self.config.train.max_epochs)
        steps = range(self.step + 1, self.config.train.max_steps + 1)
        return self._training_step.staged_batches(stream, self._shape, steps)

    def reason_to_stop(self) -> str | None:
        return self._plan.reason_to_stop(self.progress)

    def take(self, batches: Prefetcher[StagedBatch]) -> tuple[StagedBatch | None, float]:
        """A copy to the device waits for the queued steps, so a hang can show here. Slow input is none."""
        with self._hangs.watching() as limit:

            def is_busy() -> bool:
                if not (answer := self.trainer.is_busy()):
                    limit.restart()
                return answer

            return batches.take(is_busy)

    def run_step(self, staged: StagedBatch, starved_seconds: float) -> None:
        """Only the first step, which compiles, and the second, which shows how long one takes, wait for the device."""
        self.progress.step += 1
        self.progress.cursor = staged.batch.cursor
        if "compiling" in self.clock.seconds_apart:
            self._hangs.note_queued()
            with self._hangs.watching():
                self._unsettled.append((staged.batch, self.trainer.step(staged.on_device)))
            self._window.add_timing(staged.batch, starved_seconds)
            if self._hangs.step_seconds is None:
                self._settle()
            self.writer.poll()
            return
        with self._pause("compiling"), waiting_for("the training step to compile"):
            self._unsettled.append((staged.batch, self.trainer.step(staged.on_device)))
            self._until_closed.enter_context(sparing_garbage_collection())
            self.process_group.wait_for_all()  # another worker may still be compiling
            self._settle()
            log.info(f"Compiled and ran step {self.step:,} in {format_duration(self.clock.seconds_so_far())}")
        self._window.sum_waits.clear()
        self.clock.lap()

    def log_window(self) -> None:
        self._settle()
        seconds = self.clock.lap()
        readings = self._monitor.read()
        self._monitor.restart()
        self.progress.training_seconds += seconds
        fields, self._window = self._window.summary(seconds, self._baselines), Window()
        rate = fields["steps_per_s"]
        event: TrainEvent = {
            **fields,
            "learning_rate": learning_rate(self.config.optimizer, self.config.train.max_steps, self.step),
            "loss_scale": self._loss_scale if self._engine.runtime.precision == "fp16" else None,
            "gpus": [asdict(reading) for reading in readings] if readings and rate else None,
            "tokens_per_joule": tokens_per_joule(fields["tokens_per_s"], readings),
            "peak_memory": self._engine.peak_memory(),
            "epoch": self.progress.cursor.epoch,
            "training_seconds": self.progress.training_seconds,
            "seconds_left": self._steps_left() / rate if rate else None,
            "seconds_apart": dict(self.clock.seconds_apart),
        }
        self.reporter.train(self.step, event)
        if self.step - fields["steps"] == self._plan.manifest.progress.step:  # a fault should show early
            self._compare_weights()

    def _compare_weights(self) -> None:
        if self._engine.runtime.all_replicas > 1 and self._weights_compared_at != self.step:
            with self._pause("comparing replicas"):
                require_same_weights(self._training_step, self.process_group, self.step)
            self._weights_compared_at = self.step

    def evaluate(self, stop: threading.Event) -> bool:
        """Returns whether this step is the best so far. The chief evaluates, and all judge its results."""
        self._compare_weights()  # a signal may have the chief save in the midst of it
        self.progress.is_evaluation_due = True
        with self._pause("evaluating"), waiting_for("the evaluation"):
            results = self.process_group.from_chief(
                self._evaluate_and_heed(self.validator, stop) if self.validator else None
            )
            self.progress.is_evaluation_due = False
            sets, selection = self._plan.eval_sets, self.progress.selection
            if self.step:
                selection = updated_selection(selection, results[0], self.step, self.config.train)
            else:  # which has no checkpoint, so it cannot be the best
                selection = selection.model_copy(update={"at_start": scores_at_start(sets, results)})
            self.progress.selection = selection
            is_best, seconds = selection.best_step == self.step, self.clock.seconds_so_far()
            timing = {"seconds": seconds, "training_seconds": self.progress.training_seconds}
            self.reporter.record("eval", self.step, event_fields(sets, results) | timing | {"is_best": is_best})
            note = "best so far" if is_best else f"the best is step {selection.best_step}"
            first, *others = evaluation_lines(sets, results, selection, self.step)
            log.info(f"{first} | {note if self.step else 'before training'} | took {format_duration(seconds)}")
            for line in others:
                log.info(line)
        return is_best

    def _evaluate_and_heed(self, validator: Validator, stop: threading.Event) -> list[dict[str, Any]]:
        """In a thread, since compiling or one batch can outlast a scheduler's patience. A signal saves at once."""
        abandoned = threading.Event()
        with ThreadPoolExecutor(1, "tfmp-evaluation") as pool:
            evaluation = pool.submit(validator.evaluate, abandoned)
            try:
                while not (evaluation.done() or stop.is_set()):
                    wait([evaluation], _SIGNAL_POLL_SECONDS)
                if evaluation.done():
                    return evaluation.result()
                self.save_on_chief()
                self.writer.wait()
                if self.process_group.size > 1:  # the others are waiting for the results, and all stop together
                    return evaluation.result()
                raise self.stopped()
            finally:
                abandoned.set()

    def stopped(self) -> StoppedError:
        return StoppedError(f"Saved step {self.step:,}. Run the same command to go on.")

    def save(self) -> None:
        """Stalls training only to copy the state to the host."""
        self._compare_weights()
        with self._pause("saving"):
            if self.process_group.is_chief:
                self.save_on_chief()
            self.process_group.wait_for_all()  # here, since an all-reduce may time out

    def save_on_chief(self) -> None:
        self.writer.wait()
        changes: dict[str, Any] = {"progress": self.progress.model_copy(), "precision": self._engine.runtime.precision}
        changes["is_scheduled"] = self.step % self.config.train.save_every == 0 or bool(self.reason_to_stop())
        manifest, state = self._plan.manifest.model_copy(update=changes), self.trainer.read_state()
        step, stalled = self.step, self.clock.seconds_so_far()

        def report(seconds: float) -> None:
            folder = self._plan.run.step_folder(step).relative_to(self._plan.run.path)
            fields = {"path": str(folder), "stall_seconds": stalled, "seconds": seconds}
            self.reporter.record("checkpoint", step, fields)
            log.info(f"Saved {folder}: training paused {stalled:.1f} s, writing took {seconds:.1f} s")

        self.writer.save(manifest, state, report)

    @contextmanager
    def profiling(self) -> Iterator[None]:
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

    def _settle(self) -> None:
        """Waits for the queued steps and books their outcomes."""
        unsettled, self._unsettled = self._unsettled, []
        vectors = []
        for _, queued in unsettled:  # each while the later steps still run
            with self._hangs.watching():
                vectors.append(self._engine.fetch(queued).tolist())
        self._hangs.note_settled()
        may_skip = MOST_SKIPS.get(self._engine.runtime.precision, 1)
        for step, ((batch, _), vector) in enumerate(zip(unsettled, vectors, strict=True), self.step - len(vectors) + 1):
            metrics = StepMetrics(*vector[: len(StepMetrics._fields)])
            self._window.sum_waits += vector[len(metrics) :]
            self._window.add_outcome(batch, metrics.loss, metrics.grad_norm, bool(metrics.is_finite))
            self._loss_scale = metrics.loss_scale
            self.progress.skipped_in_a_row = 0 if metrics.is_finite else self.progress.skipped_in_a_row + 1
            if self.progress.skipped_in_a_row >= may_skip:
                self.writer.wait()
                saved = self._plan.run.steps()
                raise divergence(self._training_step, self.config, step, batch, metrics.loss_scale, saved)

    def _steps_left(self) -> float:
        train = self.config.train
        left = float(train.max_steps - self.step)
        if train.max_epochs:
            rows = train.max_epochs * self._plan.dataset.estimated_rows_an_epoch() - self.progress.cursor.rows_taken
            left = min(left, max(0.0, rows / self._shape.total_rows))
        return left
