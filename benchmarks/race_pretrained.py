#!/usr/bin/env python3
"""Races `tfmp train` against compiled `transformers` at a pretrained model's sizes, with random weights, on one GPU.

Both get full rows of random tokens, the same dropout, and the loss on the same positions. The peer has bf16 autocast,
fused AdamW, batches that are on the GPU already, and `torch.compile` on each layer and on the output layer with its
loss. Each contender is timed alone, in a process of its own. Tokens are the source's plus the target's.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from contenders import Contender, Tfmp, race, time_as_peer

SIGNS = 3  # which a word list gains


def encoder_decoder(config: dict[str, Any]) -> Any:
    import transformers

    ours = config["model"]
    keys = {"vocab_size": config["data"]["vocab_size"], "d_model": ours["hidden_size"]}
    for stack in ("encoder", "decoder"):
        keys |= {f"{stack}_layers": ours[f"{stack}_layers"], f"{stack}_attention_heads": ours["heads"]}
        keys |= {f"{stack}_ffn_dim": ours["ffn_size"], f"{stack}_layerdrop": 0.0}
    keys |= {key: ours[key] for key in ("dropout", "attention_dropout")} | {"activation_dropout": ours["ffn_dropout"]}
    return transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**keys, use_cache=False))


def decoder_alone(config: dict[str, Any]) -> Any:
    import transformers

    ours = config["model"]
    settings = transformers.AutoConfig.for_model(
        "qwen3" if ours["qk_norm"] else "qwen2" if ours["qkv_bias"] else "llama",
        vocab_size=config["data"]["vocab_size"],
        hidden_size=ours["hidden_size"],
        intermediate_size=ours["ffn_size"],
        num_hidden_layers=ours["decoder_layers"],
        num_attention_heads=ours["heads"],
        num_key_value_heads=ours["kv_heads"],
        head_dim=ours["head_size"] or ours["hidden_size"] // ours["heads"],
        tie_word_embeddings=ours["tie_embeddings"] != "none",
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(settings)


def time_peer(config: dict[str, Any], targets: int, steps: int, device: str) -> None:
    """The last `targets` positions of a row have a loss."""
    import torch
    import transformers

    train, width, has_encoder = config["train"], config["data"]["max_length"], config["model"]["encoder_layers"] > 0
    with torch.device(device):
        model = (encoder_decoder if has_encoder else decoder_alone)(config).train()
    if train["recompute"]:
        model.gradient_checkpointing_enable()
    if lora := train["lora"]:
        import peft

        settings = peft.LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear")
        peft.get_peft_model(model.bfloat16(), settings)
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            module.compile()

    @torch.compile
    def loss_of(hidden: Any, labels: Any) -> Any:
        logits = model.lm_head(hidden[:, -targets:]).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, labels[:, -targets:].flatten())

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    batches = torch.randint(
        4, config["data"]["vocab_size"], (steps, 3, train["batch_tokens"] // width, width), device=device
    )

    def run(count: int) -> None:
        for sources, inputs, labels in batches[:count]:
            with torch.autocast(device, torch.bfloat16):
                outputs = model.model(sources, decoder_input_ids=inputs) if has_encoder else model.model(inputs)
                loss = loss_of(outputs.last_hidden_state, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # which waits for the device

    time_as_peer(run, steps, (1 + has_encoder) * batches[0, 0].numel(), torch.cuda.max_memory_allocated)


def write_corpus(folder: Path, size: int, lengths: dict[str, int]) -> dict[str, Any]:
    """A length counts the end token."""
    words, generator = [f"w{number}" for number in range(size - SIGNS)], random.Random(0)
    (folder / "words").write_text("\n".join(words))
    for side, length in lengths.items():
        (folder / side).write_text("\n".join(" ".join(generator.choices(words, k=length - 1)) for _ in range(4096)))
    corpus = {"source": "source", "target": "target"}
    return {"train": [corpus], "source_vocabulary": "words", "target_vocabulary": "words"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a file of benchmarks/shapes")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in train.lora.rank=8")
    parser.add_argument("--contenders", nargs="+", choices=("bf16", "fp8", "peer"), default=["peer", "bf16", "fp8"])
    parser.add_argument("--side_by_side", action="store_true", help="compile all at once, which needs memory for all")
    parser.add_argument("--backend", choices=("tensorflow", "jax"), default="tensorflow")
    parser.add_argument("--steps", type=int, default=20, help="in each of three timed windows")
    parser.add_argument("--target_share", type=float, default=0.5, help="of a language model's row")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers and PEFT")
    parser.add_argument("--peer_only", metavar="JSON", help="time it with these arguments, and print JSON")
    options = parser.parse_args()
    if options.peer_only:
        time_peer(*json.loads(options.peer_only))
        return
    from tfmp.config import load_config

    config = load_config([options.shape], options.set)
    lengths = dict.fromkeys(("source", "target"), width := config.data.max_length)
    if config.model.is_decoder_only:  # the last token of a joined pair takes no position
        targets = min(width - 1, round(options.target_share * width))
        lengths = {"source": width + 1 - targets, "target": targets}
    request = [config.model_dump(mode="json"), lengths["target"], options.steps, options.device.replace("gpu", "cuda")]
    with tempfile.TemporaryDirectory() as folder:
        data = write_corpus(Path(folder), config.data.vocab_size, lengths)
        (corpus := Path(folder) / "corpus.yml").write_text(json.dumps({"data": data}))
        peer = [options.peer_python, __file__, options.shape, "--peer_only", json.dumps(request)]
        flags = ["--config", options.shape, corpus, "--backend", options.backend, "--device", options.device]
        contenders = {
            name: Contender(peer) if name == "peer" else Tfmp([*flags, "--precision", name], options.set, options.steps)
            for name in options.contenders
        }
        for name, result in race(contenders, "peer", options.side_by_side):
            print(f"{name:5}{result}", flush=True)


if __name__ == "__main__":
    main()
