#!/usr/bin/env python3
"""What `transformers` makes of sentence pairs: their ids, their scores and the sources' greedy translations.

Usage: ask_transformers.py MODEL < request.json > answers.json, where a request has `pairs` and `most_tokens`.
It needs PyTorch and `transformers`, and not tfmp.
"""

import json
import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer


def answers(name, pairs, most_tokens):
    """Greedy search is left out where `most_tokens` is 0."""
    model, loading = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    tokenizer, found = AutoTokenizer.from_pretrained(name), []
    for source, target in pairs:
        batch = tokenizer([source], text_target=[target], return_tensors="pt")
        with torch.no_grad():
            by_token = model.eval()(**batch).logits.log_softmax(-1).gather(-1, batch["labels"][..., None])
        answer = {"source": source, "target": target, "score": by_token.double().sum().item()}
        answer |= {"source_ids": batch["input_ids"][0].tolist(), "target_ids": batch["labels"][0].tolist()}
        if most_tokens:
            # tfmp never gives an empty translation.
            search = {"num_beams": 1, "min_new_tokens": 1, "max_new_tokens": most_tokens, "forced_eos_token_id": None}
            ids = model.generate(batch["input_ids"], **search)[0].tolist()[1:]
            answer["greedy_ids"] = ids[:-1] if ids[-1] == model.config.eos_token_id else ids
            answer["greedy"] = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        found.append(answer)
    return found


if __name__ == "__main__":
    json.dump(answers(sys.argv[1], **json.load(sys.stdin)), sys.stdout)
