"""Averages a run's checkpoints, and makes the average the default only if it evaluates better."""

import functools
from pathlib import Path

from tfmp.api.inference import ModelChoice
from tfmp.checkpoints.averaging import average_checkpoints, refresh_average
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import Checkpoint
from tfmp.checkpoints.trained import Trained
from tfmp.engines import Runtime
from tfmp.errors import InputError
from tfmp.generate.evaluation import EvaluationSet
from tfmp.generate.loaded import LoadedModel
from tfmp.logs import log, waiting_for
from tfmp.tasks.seq2seq.inputs import eval_sets_at_hand


def average(model: ModelChoice, last: int) -> Path:
    """With nothing to evaluate on, an average that was asked for by name is the default."""
    run = RunDirectory.existing(model.model_dirs[0])
    run.require_translation()
    steps = average_checkpoints(run, last, functools.partial(_wins, run, model.runtime(), if_untested=True))
    log.info(f"Averaged steps {', '.join(map(str, steps))}")
    return run.average_folder


def average_after_training(run: RunDirectory, last: int, runtime: Runtime) -> None:
    runtime = runtime.with_precision("bf16") if runtime.precision == "fp8" else runtime
    refresh_average(run, last, functools.partial(_wins, run, runtime, if_untested=False))


def _wins(run: RunDirectory, runtime: Runtime, average: Checkpoint, if_untested: bool) -> bool:
    """Against what would be the default without it, by the run's own metric on its first evaluation set."""
    if len(average.manifest.averaged_steps) == 1:  # it is the newest itself
        return False
    config = run.read_config()
    if not (sets := eval_sets_at_hand(config)):
        outcome = "It is the default all the same" if if_untested else "--checkpoint average uses it"
        log.info(f"The average is not evaluated, as `data.eval` is not at hand. {outcome}.")
        return if_untested
    rival, description = run.best_or_newest()
    held_out, metric = sets[0], config.train.eval_metric
    tokenizers = run.read_tokenizers(config.data.source_end_token).prompted(config.data.prompt)
    try:
        with waiting_for("the average to be evaluated"):
            trained = Trained(config, tokenizers, average.inference_weights(), "the average", average.manifest)
            loaded = LoadedModel([trained], runtime)
            evaluation = EvaluationSet.of(held_out, config, loaded.reader)
            ours = evaluation.evaluate(loaded.weights, loaded.scorer, loaded.decoder)[0][metric]
            loaded.load([rival.inference_weights()])
            theirs = evaluation.evaluate(loaded.weights, loaded.scorer, loaded.decoder)[0][metric]
    except InputError as error:  # such as lack of memory, which should not cost the average itself
        log.warning(f"The average could not be evaluated, so it is not the default. {error}")
        return False
    wins = ours < theirs if metric == "loss" else ours > theirs
    log.info(
        f"The average's {metric} is {ours:.4g}, against {theirs:.4g} for step {rival.manifest.progress.step:,} "
        f"({description}), so {'the average' if wins else 'that step'} is the default"
    )
    return wins
