"""The start and the end of a translation run. The parts compile side by side, and each is timed alone."""

import functools
import gc
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from tfmp.api import check as checking
from tfmp.api.averaging import average_after_training
from tfmp.api.startup import Startup, TrainOptions, fused_on_every_worker
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.config import Config
from tfmp.data.identity import is_present
from tfmp.data.stream import BatchShape
from tfmp.diagnostics.benchmarks.autotune import Tuning, needs_no_trial
from tfmp.diagnostics.benchmarks.baseline import Baseline
from tfmp.diagnostics.benchmarks.memory import predicted_peak, state_bytes
from tfmp.diagnostics.benchmarks.workload import Workload, expected_vocabulary
from tfmp.diagnostics.checks.kernel_comparison import verified_kernels
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines import Runtime
from tfmp.engines.opening import load_framework
from tfmp.errors import InputError
from tfmp.logs import log, waiting_for
from tfmp.processes.background import in_background
from tfmp.processes.side_by_side import SideBySide
from tfmp.tasks.seq2seq.plan import Seq2SeqPlan, plan_run
from tfmp.training.kernel_choice import KernelChoice, choose_kernels

if TYPE_CHECKING:
    from tfmp.tasks.seq2seq.task import Seq2SeqTask
    from tfmp.training.step import TrainingStep
    from tfmp.training.trainer import Preflight

_NEWEST_TRIED = (9, 0)  # for a newer GPU Triton might crash, which only the comparison's process may do


class Seq2SeqStartup(Startup[Seq2SeqPlan]):
    def __init__(
        self, config: Config, options: TrainOptions, runtime: Runtime, processes: SideBySide, workers: ProcessGroup
    ) -> None:
        choose_kernels(config, runtime, processes.gpu_query)  # refuses settings that cannot work, before any waiting
        super().__init__(config, options, runtime, processes, workers)
        self._expected = functools.cache(lambda: expected_vocabulary(config))
        self._kernels = in_background(lambda: verified_kernels(config, runtime, self._expected(), processes))
        if runtime.device == "gpu" and not all(is_present(corpus, config.data) for corpus in config.data.train):
            self._passed_checks()  # a download can take hours

    def plan(self, run: RunDirectory) -> Seq2SeqPlan:
        with waiting_for("the data and the checkpoint" if run.steps() else "the data"):
            return plan_run(self._config, run, self._options.with_eval)

    def build(self, plan: Seq2SeqPlan) -> tuple["TrainingStep", "Preflight"]:
        runtime, processes, workers = self._runtime, self._processes, self._workers
        log.info(f"Data:      {plan.describe_data()}")
        log.info(f"Tokenizer: {plan.tokenizers.describe()}")
        workload = Workload.of(plan.config, runtime, plan.tokenizers.vocabulary, plan.cache_folder, workers.size)
        with self._blaming_a_failed_check():
            if self._options.check and runtime.precision == "fp16" and plan.stored and not plan.manifest.progress.step:
                checking.require_fp16_range(workload, processes)
            baseline = Baseline(workload, processes) if self._wants_baseline() else None
            load_framework(runtime.backend)
            hoped = replace(workload, kernels=choose_kernels(workload.config, runtime, processes.gpu_query))
            loaded = self._load_beside_others(plan, hoped) if self._is_worth_loading_early(hoped) else None
            workload = replace(workload, kernels=fused_on_every_worker(self._kernels_for(workload), workers))
            tuning = Tuning(workload, processes, plan.run.path / "autotune.json") if workers.is_chief else None
            if loaded and workload.kernels != hoped.kernels:
                loaded = None
                gc.collect()  # or its state would stay on the device
            if not loaded and tuning and workers.size == 1:
                loaded = self._load_beside_others(plan, tuning.likeliest)
        self._passed_checks()
        workload = tuning.result() if tuning else workload
        shape = BatchShape(**workers.from_chief(asdict(workload.shape)) | {"replicas": runtime.replicas * workers.size})
        timed = self._baseline_for(workload, baseline, may_wait=bool(loaded) and runtime.replicas == 1)
        step, task = loaded or self._load(plan, workload)
        task.shape, plan.stored = shape, None  # the devices hold it now
        from tfmp.tasks.seq2seq.validation import Validator
        from tfmp.training.trainer import Preflight

        evaluator = None
        if plan.eval_sets and workers.is_chief:
            # Loading a program makes a GPU wait, which beside NCCL's kernels can be a deadlock.
            precompiles = step.engine.runtime.all_replicas == 1 and processes.is_roomy_for(predicted_peak(workload))
            evaluator = Validator(plan.eval_sets, plan.tokenizers, step, task.model, precompiles)
        return step, Preflight(processes.gpu_query, checks=self._passed_checks, baseline=timed, evaluator=evaluator)

    def finish(self, plan: Seq2SeqPlan) -> None:
        average_after_training(plan.run, self._config.train.average_last, self._runtime)

    def _baseline_for(
        self, workload: Workload, baseline: Baseline | None, may_wait: bool
    ) -> Callable[[], Future[Any]] | None:
        """Where there is room, the first step compiles while fp32 does. Otherwise this waits for fp32."""
        processes, first_step, peak = self._processes, ExitStack(), predicted_peak(workload)

        @functools.cache
        def timed() -> dict[str, Any] | None:
            first_step.close()
            measured = baseline.result(workload.shape) if baseline else None
            processes.close()  # a trial that autotune did not need may still hold memory
            return measured

        if baseline and may_wait and processes.is_busy() and (share := processes.share_for_caller(peak, peak)):
            first_step.enter_context(share.compiling())
        elif not timed():
            return None
        return functools.partial(in_background, timed)

    def _kernels_for(self, workload: Workload) -> KernelChoice:
        """A small corpus or new characters give another vocabulary than was expected. The loss depends on it."""
        with suppress(InputError):  # a base model or a file that is gone, where the run has its own copy
            choice = self._kernels.result()
            if self._expected().target_size == workload.vocabulary.target_size:
                return choice
        return verified_kernels(workload.config, self._runtime, workload.vocabulary, self._processes)

    def _is_worth_loading_early(self, hoped: Workload) -> bool:
        """With kernels that are still being compared. No trial of batch sizes may have to wait for that."""
        target = hoped.kernels.target
        if self._kernels.done() or self._workers.size > 1 or not target or target.capability > _NEWEST_TRIED:
            return False
        return hoped.config.train.batch_tokens != "auto" or needs_no_trial(hoped, self._processes)

    def _load_beside_others(self, plan: Seq2SeqPlan, likeliest: Workload) -> "tuple[TrainingStep, Seq2SeqTask] | None":
        """Loads and traces the step while the others work, where the GPU has room for that."""
        share = self._processes.share_for_caller(state_bytes(likeliest), predicted_peak(likeliest))
        if share is None:
            return None
        with share.compiling():
            runtime = replace(share.limit(self._runtime), shares_gpu=True)
            step, task = self._load(plan, replace(likeliest, runtime=runtime))
            if self._processes.is_busy():
                with suppress(Exception):  # the comparison reports a kernel's fault, and the first step any other
                    step.prepare()
        return step, task

    def _load(self, plan: Seq2SeqPlan, workload: Workload) -> "tuple[TrainingStep, Seq2SeqTask]":
        with waiting_for("the model to load"):
            engine = self._open_engine(workload.runtime)
            from tfmp.training.step import TrainingStep

            with engine.explaining_memory_errors(workload.memory_remedy):
                task = replace(workload, runtime=engine.runtime).task(plan.dataset)
                step = TrainingStep(engine, task, plan.stored)
        return step, task
