"""Tiny language models for make_huggingface_fixtures.py. Each has the kind of tokenizer that its public models have."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

_TURNS = "{% for turn in messages %}"
_MARKED = _TURNS + "<|open|>{{ turn.role }}\n{{ turn.content }}<|close|>\n{% endfor %}"
_TEMPLATES = {
    "llama": "{{ bos_token }}<|open|>system\n\nBe brief.<|close|>"
    + _TURNS
    + "<|open|>{{ turn.role }}\n\n{{ turn.content | trim }}<|close|>{% endfor %}"
    + "{% if add_generation_prompt %}<|open|>assistant{{ '\n\n' }}{% endif %}",
    "mistral": "{{ bos_token }}"
    + _TURNS
    + "{{ '[INST] ' + turn.content + '[/INST]' if turn.role == 'user' else ' ' + turn.content + eos_token }}"
    + "{% endfor %}",
    "qwen3": _MARKED.replace("{{ turn.content", "{{ '<think></think>\n' * (turn.role != 'user') + turn.content")
    + "{% if add_generation_prompt %}<|open|>assistant\n"
    + "{{ '' if enable_thinking else '<think></think>\n' }}{% endif %}",
    "gemma3": "{{ bos_token }}" + _MARKED + "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}",
}
_SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SETTINGS: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": _LLAMA_3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}},
    "mistral": {"sliding_window": 12, "num_key_value_heads": 1},
    "qwen2": _SLIDING | {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma3": {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 7, "sliding_window_pattern": 2},
}
_SETTINGS["gemma3"]["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
NAMES = tuple(_SETTINGS)


def _pipeline(name: str, lines: Sequence[str]) -> tokenizers.Tokenizer:
    specials = ["<end>", "<|open|>", "<|close|>", "<pad>", "<bos>"]
    if name not in ("mistral", "gemma3"):
        built = tokenizers.Tokenizer(tokenizers.models.BPE())
        built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        built.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=360, initial_alphabet=alphabet))
        built.add_special_tokens(specials)
        built.add_tokens(["<think>", "</think>"] * (name == "qwen3"))
        return built
    specials += ["<unk>", *["[INST]", "[/INST]"] * (name == "mistral")]
    built = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    built.pre_tokenizer = pre_tokenizers.Metaspace()
    first = [*specials, *(f"<0x{value:02X}>" for value in range(256))]
    built.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=first))
    built = tokenizers.Tokenizer.from_str(json.dumps(json.loads(built.to_str()) | {"added_tokens": []}))
    built.add_special_tokens(specials)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    if name == "mistral":
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        built.pre_tokenizer, built.normalizer = None, normalizers.Replace(" ", "\u2581")
        built.add_tokens([tokenizers.AddedToken("\n\n", normalized=False)])
    built.decoder = decoders.Sequence(steps)
    return built


def language_model(name: str, folder: Path, lines: Sequence[str]) -> Any:
    signs = {"eos_token": "<end>", "pad_token": "<pad>"} | ({} if "qwen" in name else {"bos_token": "<bos>"})
    signs |= {"unk_token": "<unk>"} if name in ("mistral", "gemma3") else {}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_pipeline(name, lines), chat_template=_TEMPLATES.get(name), **signs
    )
    tokenizer.save_pretrained(folder)
    keys: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    keys |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    keys |= {"vocab_size": len(tokenizer) + 3 * ("qwen" in name), "initializer_range": 0.1}
    keys |= {f"{sign}_token_id": getattr(tokenizer, f"{sign}_token_id") for sign in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(name.replace("gemma3", "gemma3_text"), **keys | _SETTINGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    if name in ("llama", "qwen3", "gemma3"):
        model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<end>", "<|close|>"])
    return model
