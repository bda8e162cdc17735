"""Writes a LoRA run's adapter alone, as PEFT loads it onto the base model in `transformers`."""

from pathlib import Path

from tfmp.checkpoints.store import Arrays, write_arrays
from tfmp.checkpoints.trained import Trained
from tfmp.errors import InputError
from tfmp.export.huggingface import converter_for
from tfmp.layers.lora import factors_of
from tfmp.logs import log
from tfmp.models.huggingface import write_json


def export_peft(trained: Trained, folder: Path) -> None:
    if (lora := trained.manifest.lora) is None:
        raise InputError("This run was trained without `train.lora`, so it has no adapter. Use --format huggingface.")
    if lora["new_tokens"]:
        raise InputError(
            "This run also trained the embeddings of new tokens, which the base model has no rows for. "
            "Use --format huggingface, which merges all of it."
        )
    modules: list[str] = []
    tensors: Arrays = {}
    converter = converter_for(trained)
    for weight in converter.weights(trained.config.model, trained.tokenizers.vocabulary):
        for name, (down, up) in zip(weight.hf, factors_of(trained.weights, weight.ours), strict=False):
            modules.append(module := converter.module_of(name))
            tensors |= {f"base_model.model.{module}.lora_{key}.weight": x.T for key, x in (("A", down), ("B", up))}
    if (base := trained.manifest.imported_from) is None:
        log.warning(
            f"The adapter belongs on the weights of {trained.config.train.init_from or 'this run'}, which are no "
            "imported model's. Export those with --format huggingface, and load it onto that."
        )
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if trained.config.model.is_decoder_only else "SEQ_2_SEQ_LM",
        "base_model_name_or_path": base and base.name,
        "revision": base and base.revision,
        "r": lora["rank"],
        "lora_alpha": lora["alpha"],
        "lora_dropout": trained.config.train.lora.dropout if trained.config.train.lora else 0.0,
        "target_modules": modules,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings)
    write_arrays(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
