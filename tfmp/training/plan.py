"""What any run settles before a framework loads: where it starts, when it stops, and that its workers agree."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any

import tfmp
from tfmp.checkpoints.manifest import Manifest, Progress, Selection
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import Arrays
from tfmp.config import Config
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines import Runtime
from tfmp.logs import log
from tfmp.training.changes import flatten


@dataclass
class Plan(ABC):
    config: Config
    run: RunDirectory
    manifest: Manifest  # as of the step that the run starts from
    stored: dict[str, Arrays] | None  # the state to start from, or None for new weights
    origin: str
    evaluates: bool

    def reason_to_stop(self, progress: Progress | None = None) -> str | None:
        train, progress = self.config.train, progress or self.manifest.progress
        if progress.stopped_by:
            return f"the callback {progress.stopped_by} having stopped it"
        if self.evaluates and 0 < train.early_stopping.patience <= progress.selection.evaluations_without_gain:
            return (
                f"no gain in {train.eval_metric} for `train.early_stopping.patience` ({train.early_stopping.patience})"
            )
        if train.max_epochs and progress.cursor.epoch >= train.max_epochs:
            return f"`train.max_epochs` ({train.max_epochs}) reached"
        return f"`train.max_steps` ({train.max_steps:,}) reached" if progress.step >= train.max_steps else None

    @abstractmethod
    def write_setup(self) -> None: ...

    def data_facts(self) -> dict[str, Any]:
        """What all workers must find the same, by name."""
        return {}


def carried_over(selection: Selection, judged_by: str) -> Selection:
    """`judged_by` is a digest of the metric and the evaluation set."""
    if selection.judged_by == judged_by:
        return selection
    if selection.judged_by is not None:
        log.warning("The evaluation set or metric changed, so the best score and the patience start anew.")
    return Selection(judged_by=judged_by)


def require_same_settings(process_group: ProcessGroup, config: Config, runtime: Runtime, with_eval: bool) -> None:
    """These also decide the batch's shape. Paths to data may differ, since its content is compared."""
    keys = flatten(config.model_dump(mode="json", exclude={"model_dir", "data", "decoding"}))
    keys |= {name: value for name, value in asdict(runtime).items() if name in keys}
    keys["num_gpus"] = runtime.replicas
    facts = {"tfmp's version": tfmp.__version__, "--with_eval": with_eval}
    process_group.require_same(
        facts | {f"`{key}`": value for key, value in keys.items()},
        "Give every worker the same version, config and flags.",
    )


def require_same_start(process_group: ProcessGroup, plan: Plan) -> None:
    progress = plan.manifest.progress
    process_group.require_same(
        {"the step to start from": progress.step}, "Put `model_dir` on a file system that all workers share."
    )
    process_group.require_same(
        plan.data_facts(),
        "Give every worker the same files, and share TFMP_CACHE_DIR or set `data.sentencepiece_model`.",
    )
    process_group.require_same(
        {"the checkpoint's progress": progress.model_dump_json()}, "Give every worker the same `model_dir`."
    )
