"""Refuses workers that would not be training the same run."""

from dataclasses import asdict

import tfmp
from tfmp.config import Config
from tfmp.distributed.process_group import ProcessGroup
from tfmp.engines import Runtime
from tfmp.training.changes import flatten
from tfmp.training.plan import Plan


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
        {"the step to start from": progress.step},
        "Put `model_dir` on a file system that all workers share.",
    )
    process_group.require_same(
        {
            "`data.max_length`": plan.dataset.max_length,
            "the tokenizer's digest": plan.manifest.tokenizer,
            "the training data's digest": plan.manifest.data,
            "the evaluation set's digest": progress.selection.judged_by,
            "the digests of all evaluation sets": [each.digest for each in plan.eval_sets],
        },
        "Give every worker the same files, and share TFMP_CACHE_DIR or set `data.sentencepiece_model`.",
    )
    process_group.require_same(
        {"the checkpoint's progress": progress.model_dump_json()},
        "Give every worker the same `model_dir`.",
    )
