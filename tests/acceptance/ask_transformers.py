#!/usr/bin/env python3
"""What `transformers` makes of sentence pairs: their ids, their scores and the sources' greedy translations.

Usage: ask_transformers.py MODEL < request.json > answers.json, where a request has the arguments of `answers`, or with
`folder` or `rates`, those of `lora_steps` or `training_losses`. It needs PyTorch, `transformers` and PEFT.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

LORA = {"rank": 4, "alpha": 12, "rate": 2e-3, "steps": 10}
PROMPT = "Into German: {source}\nGerman:"  # for a language model


def load(name, languages):
    kind = AutoModelForSeq2SeqLM if AutoConfig.from_pretrained(name).is_encoder_decoder else AutoModelForCausalLM
    model, loading = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    tokenizer = AutoTokenizer.from_pretrained(name)
    if languages:
        tokenizer.src_lang, tokenizer.tgt_lang = languages
    return model.eval(), tokenizer


def end_ids(model):
    return torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()


def prompt_and_target(model, tokenizer, source, target, prompt=PROMPT):
    """The target's ids are cut from those of the whole conversation."""
    message = prompt.format(source=source)
    if not tokenizer.chat_template:
        asked, whole = tokenizer([message, f"{message} {target}{tokenizer.eos_token}"])["input_ids"]
    else:
        turns = [{"role": "user", "content": message}, {"role": "assistant", "content": target}]
        asked, whole = (
            tokenizer.apply_chat_template(turns[:count], add_generation_prompt=count == 1, enable_thinking=False)[
                "input_ids"
            ]
            for count in (1, 2)
        )
    assert whole[: len(asked)] == asked
    rest = whole[len(asked) :]
    return asked, rest[: 1 + min(rest.index(end) for end in end_ids(model) if end in rest)]


def batch_of(model, tokenizer, pairs):
    if model.config.is_encoder_decoder:
        sources, targets = map(list, zip(*pairs, strict=True))
        inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
        return inputs
    return joined_batch([prompt_and_target(model, tokenizer, *pair) for pair in pairs])


def joined_batch(encoded):
    def padded(rows, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)

    labels = padded([[-100] * len(asked) + target for asked, target in encoded], -100)
    return {"input_ids": padded([asked + target for asked, target in encoded], 0), "labels": labels}


def training_losses(name, encoded, rates, beta2, clip_norm):
    """Of a language model's whole weights. `encoded` has each step's pairs of ids, and `rates` its learning rate."""
    (model, _), losses = load(name, ()), []
    # The pad token's lookups would get no gradient, and SmolLM2's also ends each turn. tfmp trains it like any other.
    model.get_input_embeddings().padding_idx = None
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, beta2))
    for step, (pairs, rate) in enumerate(zip(encoded, rates, strict=True), 1):
        (loss := model(**joined_batch(pairs)).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.param_groups[0].update(lr=rate, eps=1e-8 / (1 - beta2**step) ** 0.5)  # as Keras places epsilon
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def language_model_answer(model, tokenizer, source, target, most_tokens):
    asked, wanted = prompt_and_target(model, tokenizer, source, target)
    with torch.no_grad():
        logits = model(torch.tensor([asked + wanted[:-1]])).logits[0, len(asked) - 1 :]
    score = logits.log_softmax(-1)[range(len(wanted)), wanted].double().sum().item()
    answer = {"source": source, "target": target, "score": score, "source_ids": asked, "target_ids": wanted}
    if most_tokens:
        search = {"num_beams": 1, "do_sample": False, "min_new_tokens": 1, "max_new_tokens": most_tokens}
        ids = model.generate(input_ids=torch.tensor([asked]), **search)[0].tolist()[len(asked) :]
        answer["greedy_ids"] = ids[:-1] if ids[-1] in end_ids(model) else ids
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        answer["greedy"] = " ".join(lines if tokenizer.chat_template else lines[:1])
    return answer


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
        (loss := model.eval()(**batch_of(model, tokenizer, batch)).loss).backward()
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
    if not model.config.is_encoder_decoder:
        return [language_model_answer(model.eval(), tokenizer, *pair, most_tokens) for pair in pairs]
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
    ask = lora_steps if "folder" in request else training_losses if "rates" in request else answers
    json.dump(ask(sys.argv[1], **request), sys.stdout)
