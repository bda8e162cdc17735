"""Why each remaining key of OpenNMT-tf's has no place in a tfmp config."""

from fnmatch import fnmatchcase

from tfmp.importers.opennmt.config import TheirConfig

# The first match wins.
_REASONS = {
    "*.length_bucket_width *.pad_to_bucket_boundary": "tfmp packs sentences into rows, and needs no buckets.",
    "train.sample_buffer_size": "tfmp shuffles the whole corpus in each epoch.",
    "*.prefetch_buffer_size *.num_threads": "tfmp tokenizes once, and sizes its own input queue.",
    "train.batch_size_autotune_*": "`train.batch_tokens: auto` has no settings.",
    "params.optimizer_params.clipnorm params.optimizer_params.clipvalue": (
        "tfmp clips the norm of all gradients together, with `optimizer.clip_norm`, which is off unless you set it."
    ),
    "params.optimizer_params.weight_decay": (
        "tfmp multiplies `optimizer.weight_decay` by the learning rate, and OpenNMT-tf does not. It is off."
    ),
    "params.optimizer_params.*": "tfmp's Adam has no such option.",
    "params.decay_params.initial_learning_rate": "tfmp's warm-up starts from 0.",
    "params.decay_params.* params.decay_step_duration params.start_decay_steps params.minimum_learning_rate": (
        "tfmp's schedules take a peak rate and the warm-up steps only."
    ),
    "params.average_loss_in_time": "tfmp always averages the loss over tokens.",
    "params.regularization.*": "tfmp has `optimizer.weight_decay` instead, which is off.",
    "data.*_embedding.*": "tfmp loads no pretrained embeddings; those in a checkpoint do come along.",
    "data.train_alignments params.guided_alignment_*": "tfmp has no guided alignment.",
    "data.example_weights": "tfmp weights corpora, not single pairs.",
    "params.scheduled_sampling_* params.contrastive_learning params.max_margin_eta params.mask_loss_outliers": (
        "tfmp trains with cross-entropy on the reference only."
    ),
    "params.minimum_decoding_length": "a translation has at least one token, and tfmp has no other lower limit.",
    "params.coverage_penalty params.decoding_* params.replace_unknown_target": ("tfmp's search has no such option."),
    "params.num_hypotheses infer.n_best infer.with_scores": "a config has no such key; see `tfmp translate --help`.",
    "*.with_alignments score.with_token_level": "tfmp prints neither alignments nor scores of single tokens.",
    "*.batch_size *.batch_type": "tfmp sizes these batches itself.",
    "eval.export_format eval.max_exports_to_keep data.export_vocabulary_assets params.tflite_output_size": (
        "`tfmp export` exports, after training."
    ),
    "eval.save_eval_predictions": "tfmp keeps an evaluation's scores, not its translations.",
}
_UNKNOWN = "tfmp does not know this key. If it is misspelt, OpenNMT-tf ignored it too."


def leave_the_rest(opennmt: TheirConfig) -> None:
    for key in opennmt.unread():
        matches = (why for patterns, why in _REASONS.items() if any(fnmatchcase(key, p) for p in patterns.split()))
        opennmt.leave(key, next(matches, _UNKNOWN))
