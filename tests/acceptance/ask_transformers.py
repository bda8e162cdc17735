#!/usr/bin/env python3
"""What `transformers` makes of sentence pairs: their ids, their scores and the sources' greedy translations.

Usage: ask_transformers.py MODEL < request.json > answers.json, where a request has the arguments of `answers`, or with
`folder`, those of `lora_steps`. It needs PyTorch, `transformers` and PEFT, and not tfmp.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

LORA = {"rank": 4, "alpha": 12, "rate": 2e-3, "steps": 10}


def load(name, languages):
    model, loading = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    tokenizer = AutoTokenizer.from_pretrained(name)
    if languages:
        tokenizer.src_lang, tokenizer.tgt_lang = languages
    return model.eval(), tokenizer


def lora_steps(name, pairs, folder, languages=()):
    """Saves a new adapter in `folder`, and gives PEFT's losses from it on. Each step has the next three pairs."""
    import peft

    model, tokenizer = load(name, languages)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear")
    )
    Path(folder).mkdir(exist_ok=True)
    save_file(peft.get_peft_model_state_dict(model), Path(folder) / "adapter_model.safetensors")
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], LORA["rate"])
    losses, batches = [], [pairs[3 * step : 3 * step + 3] for step in range(LORA["steps"])]
    for step, batch in enumerate(batches, 1):
        sources, targets = map(list, zip(*batch, strict=True))
        inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
        (loss := model.eval()(**inputs).loss).backward()
        optimizer.param_groups[0]["eps"] = 1e-8 / (1 - 0.999**step) ** 0.5  # as Keras places it
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return LORA | {"batches": batches, "losses": losses}


def answers(name, pairs, most_tokens, languages=(), adapter=None):
    """Greedy search is left out where `most_tokens` is 0."""
    (model, tokenizer), found = load(name, languages), []
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    opens = int(model.config.model_type in ("bart", "mbart", "m2m_100"))
    for source, target in pairs:
        batch = tokenizer([source], text_target=[target], return_tensors="pt")
        with torch.no_grad():
            by_token = model.eval()(**batch).logits.log_softmax(-1).gather(-1, batch["labels"][..., None])
        answer = {"source": source, "target": target, "score": by_token.double().sum().item()}
        answer |= {"source_ids": batch["input_ids"][0].tolist(), "target_ids": batch["labels"][0].tolist()}
        if most_tokens:
            # tfmp never gives an empty translation.
            search = {"num_beams": 1, "min_new_tokens": 1 + opens, "max_new_tokens": most_tokens + opens}
            search |= {"forced_eos_token_id": None, "min_length": 0, "no_repeat_ngram_size": 0}
            search |= {"forced_bos_token_id": answer["target_ids"][0]} if opens else {}
            ids = model.generate(input_ids=batch["input_ids"], **search)[0].tolist()[1 + opens :]
            answer["greedy_ids"] = ids[:-1] if ids[-1] == model.config.eos_token_id else ids
            answer["greedy"] = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        found.append(answer)
    return found


if __name__ == "__main__":
    request = json.load(sys.stdin)
    json.dump((lora_steps if "folder" in request else answers)(sys.argv[1], **request), sys.stdout)
