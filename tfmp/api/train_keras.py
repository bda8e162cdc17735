"""The start and the end of a run of a user's own Keras model."""

import functools
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfmp.api.startup import Startup, TrainOptions, logged_checks
from tfmp.checkpoints.manifest import MANIFEST_NAME
from tfmp.checkpoints.run_directory import KERAS_MODEL, RunDirectory
from tfmp.config import Config
from tfmp.diagnostics.benchmarks.baseline import keras_baseline
from tfmp.diagnostics.checks.check_layers import check_layers
from tfmp.diagnostics.checks.check_step import check_dtypes, check_step_placement
from tfmp.diagnostics.checks.kernel_comparison import verified_fp8_casts
from tfmp.diagnostics.checks.verdict import CheckReport
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines import Runtime, open_engine
from tfmp.engines.base import Engine
from tfmp.logs import log, waiting_for
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide
from tfmp.tasks.keras_model.plan import KerasCode, KerasPlan, plan_keras_run
from tfmp.training.kernel_choice import KernelChoice
from tfmp.training.plan import carried_over

if TYPE_CHECKING:
    from tfmp.tasks.keras_model.task import KerasTask
    from tfmp.training.step import TrainingStep
    from tfmp.training.trainer import Preflight


class KerasStartup(Startup[KerasPlan]):
    def __init__(
        self,
        code: KerasCode,
        config: Config,
        options: TrainOptions,
        runtime: Runtime,
        processes: SideBySide,
        workers: ProcessGroup,
    ) -> None:
        # Without XLA a model may need the CPU for an assertion or a lookup. The step's check finds a matmul there.
        super().__init__(config, options, replace(runtime, soft_placement=True), processes, workers)
        self._code = code
        self._task: KerasTask | None = None

    def plan(self, run: RunDirectory) -> KerasPlan:
        with waiting_for("the checkpoint"):
            return plan_keras_run(self._config, run, self._options.with_eval)

    def build(self, plan: KerasPlan) -> tuple["TrainingStep", "Preflight"]:
        config, runtime, processes, progress = self._config, self._runtime, self._processes, plan.manifest.progress
        with self._blaming_a_failed_check():
            kernels = verified_fp8_casts(config, runtime, processes)
        self._passed_checks()
        baseline = keras_baseline(self._code, config, runtime, processes) if self._wants_baseline() else None
        engine = self._open_engine(runtime)
        from tfmp.tasks.keras_model.results import KerasEvaluator, obstacle_to_saving
        from tfmp.training.step import TrainingStep
        from tfmp.training.trainer import Preflight

        task, evaluator = self._load(engine, plan, kernels), None
        self._workers.require_same(task.data_facts(), "Have the data function give every worker the same batches.")
        if obstacle := obstacle_to_saving(task.model.model):
            log.warning(f"Keras cannot save this model whole, so the run will end with model.weights.h5: {obstacle}")
        if plan.evaluates:
            evaluator = KerasEvaluator(task.model, task.split("eval"), config.train, task.hooks)
            progress.selection = carried_over(progress.selection, evaluator.digest)
            task.start_extras = {"eval_metric": config.train.eval_metric, "eval_mode": evaluator.mode}
        with waiting_for("the model to load"), engine.explaining_memory_errors(task.remedies().out_of_memory):
            step = TrainingStep(engine, task, plan.stored)
        plan.stored = None  # the devices hold it now
        if evaluator:
            evaluator.trainer = step.trainer

        def checks() -> list[dict[str, Any]]:
            if not self._options.check or runtime.device == "cpu":
                return self._passed_checks()
            return self._passed_checks() + logged_checks(check_keras_step(step, task))

        timed = functools.partial(in_background, lambda: baseline) if baseline else None
        return step, Preflight(processes.gpu_query, checks=checks, baseline=timed, evaluator=evaluator)

    def explaining_errors(self) -> AbstractContextManager[None]:
        assert self._task is not None
        return self._task.model.quoting("gives a model whose step fails")

    def finish(self, plan: KerasPlan) -> None:
        run, task = plan.run, self._task
        if task is None:
            saved = (run.step_folder(run.steps()[-1]) / MANIFEST_NAME).stat().st_mtime
            files = (run.path / KERAS_MODEL, (run.path / KERAS_MODEL).with_suffix(".weights.h5"))
            if any(file.exists() and file.stat().st_mtime >= saved for file in files):
                return
            task = self._load(open_engine(replace(self._runtime, replicas=1)), plan, KernelChoice())
        from tfmp.tasks.keras_model.results import write_finished_model

        with waiting_for(f"{KERAS_MODEL} to be written"):
            write_finished_model(task.model, run, task.hooks)

    def callback_attributes(self) -> list[dict[str, Any]]:
        return self._task.hooks.learnt() if self._task and self._task.hooks else []

    def _load(self, engine: Engine, plan: KerasPlan, kernels: KernelChoice) -> "KerasTask":
        from tfmp.tasks.keras_model.task import KerasTask

        progress = plan.manifest.progress
        with waiting_for("the model and the data"), engine.explaining_memory_errors("Make the model smaller."):
            self._task = task = KerasTask(engine, self._config, self._code, kernels, progress.cursor)
            if plan.stored:
                task.model.restore(plan.stored, str(plan.run.path if progress.step else self._config.train.init_from))
            if task.hooks:
                task.hooks.begin(plan.stored, progress)
        return task


def check_keras_step(step: "TrainingStep", task: "KerasTask") -> CheckReport:
    """Where the real step's matmuls run, and in which dtypes. It also counts them, for the MFU."""
    from tfmp.engines.layers import with_layer_names

    engine, runtime, batch = step.engine, step.engine.runtime, task.example_batch()
    with waiting_for("the training step to be compiled and checked"):
        state = step.trainer.read_state()
        inspection = with_layer_names(step.trainer.inspect(step.stage(batch).on_device), task.layers)
        step.trainer.assign(state)  # inspecting may run a step
    examples = batch.loss_weight * runtime.replicas / runtime.all_replicas
    task.flops_an_example = sum(matmul.flops for matmul in inspection.matmuls) / examples
    if not inspection.placements:  # a model of lookups and sums
        return CheckReport([])
    devices = [f"{runtime.device.upper()}:{n}" for n in range(runtime.replicas)]
    capability = next((gpu.capability for gpu in engine.describe().gpus), None)
    placed = replace(inspection, placements=[])  # which is checked for all the devices at once
    checks = [check_step_placement(inspection, devices), check_dtypes(inspection, runtime.precision, runtime.tf32)]
    return CheckReport(checks) + check_layers(placed, runtime.precision, runtime.tf32, capability, devices[0])
