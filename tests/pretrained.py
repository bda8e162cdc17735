"""Tiny models, and what `transformers` and PEFT say of them. Both are from scripts/make_huggingface_fixtures.py."""

import json
import shutil

from safetensors.numpy import load_file, save_file

from tests.support import FIXTURES, Cli
from tfmp.config import load_config
from tfmp.data.rows import rows_from_pairs
from tfmp.data.stream import BatchShape
from tfmp.export.huggingface import converter_for
from tfmp.generate.scorer import encode_pairs
from tfmp.layers.lora import factor_names

MODELS = ("marian", "t5", "flan_t5", "bart", "mbart", "m2m_100", "nllb")
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "gemma3")
FOLDER = FIXTURES / "huggingface"


def answers(name):
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()]


def imported(source, run, *flags):
    flags += ("--source_language", "en", "--target_language", "de") * (source in MODELS[-3:])
    flags += ("--prompt", "Into German: {source}\nGerman:") * (source in LANGUAGE_MODELS)
    Cli(None).ok("import_hf", "--model", FOLDER / source, "--output_dir", run, *flags)
    return run


def copied(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / "theirs")


def multilingual_marian(tmp_path):
    """One of its ordinary tokens becomes a second language code."""
    path = copied("marian", tmp_path) / "vocab.json"
    ids = json.loads(path.read_text())
    ids[">>fra<<"] = ids.pop("\u2581sleeps")
    path.write_text(json.dumps(ids))
    return path.parent


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


def adapter_from_peft(base, folder):
    theirs, ours = load_file(folder / "adapter_model.safetensors"), {}
    for weight in converter_for(base).weights(base.config.model, base.tokenizers.vocabulary):
        for part, name in enumerate(weight.hf if weight.is_transposed else ()):
            keys = (f"base_model.model.{name.removesuffix('weight')}lora_{key}.weight" for key in "AB")
            ours |= {own: theirs.pop(key).T for own, key in zip(factor_names(weight.ours, part), keys, strict=True)}
    assert not theirs
    return ours


def losses_from(engine, base, adapter, theirs, width=64):
    """On the batches, and with the settings, of `lora_steps` in tests/acceptance/ask_transformers.py."""
    from tests.steps import run_step  # these load Keras
    from tfmp.tasks.seq2seq.task import Seq2SeqTask
    from tfmp.training.kernel_choice import KernelChoice
    from tfmp.training.step import TrainingStep

    adam = {"learning_rate": theirs["rate"], "beta2": 0.999, "warmup_steps": 0, "decay": "constant", "clip_norm": 0}
    train = {"lora": {"rank": theirs["rank"], "alpha": theirs["alpha"]}, "label_smoothing": 0}
    model = base.config.model.model_dump() | dict.fromkeys(base.config.model.dropout_keys(), 0)
    config = load_config([{"model": model, "optimizer": adam, "train": train, "data": {"max_length": width}}])
    shape, tokenizers = BatchShape(1, 1, 3, width), base.tokenizers.between(base.config.languages)
    task = Seq2SeqTask(config, engine.runtime, tokenizers.vocabulary, None, shape, KernelChoice())
    step = TrainingStep(engine, task, {"weights": base.weights | adapter})
    is_joined = config.model.is_decoder_only
    batches = (zip(*encode_pairs(tokenizers, pairs), strict=True) for pairs in theirs["batches"])
    return [run_step(step, rows_from_pairs(*batch, (3, width), joined=is_joined)).loss for batch in batches]
