#!/usr/bin/env python3
"""Holds imported, fine-tuned and exported models against `transformers`.

Usage: check_huggingface.py PEER_PYTHON [MODEL ...], where that Python has tfmp[pickle], `transformers` and PEFT.
A model is a name on the hub or a folder. The default is the tests' tiny models of BART's and Llama's kin, SmolLM2,
bart-large-cnn, t5-small, flan-t5-small and opus-mt-en-de. Where the last cannot be downloaded, one with its
configuration takes its place.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

import tfmp
from tfmp.data.demo import demo_pairs

ROOT = Path(__file__).parents[2]
OPUS_MT = "Helsinki-NLP/opus-mt-en-de"
FIXTURES = ROOT / "tests" / "fixtures" / "huggingface"
LANGUAGES = {"mbart": ("en_XX", "de_DE"), "m2m_100": ("en", "de"), "nllb": ("eng_Latn", "deu_Latn")}  # by the name
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "gemma3")
PROMPT = "Into German: {source}\nGerman:"  # as in ask_transformers.py
TOLERANCE, GREEDY_TOKENS, LONGEST = 0.01, 40, 300
MOST_TRAINED = 10**8  # weights; a larger model is too slow on a CPU
PAIRS = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    ("Two dogs are playing in the snow.", "Zwei Hunde spielen im Schnee."),
    (
        "We don't know whether it's true \u2013 or \"just\" a rumour!",
        "Wir wissen nicht, ob es stimmt \u2013 oder \u201enur\u201c ein Gerücht ist!",
    ),
    ("The price rose by 3.5% to \u20ac1,200  in 2019.", "Der Preis stieg 2019 um 3,5\u00a0% auf 1.200 \u20ac."),
    ("Hello", "Hallo"),
]
NEW_PAIRS = [
    ("good <2el> day", "\u03ba\u03b1\u03bb\u03ae \u03bc\u03ad\u03c1\u03b1"),
    ("\u0436\u0443\u043a", "ein Käfer"),
]
TO_PICKLE = f"""import runpy, sys, torch
load = runpy.run_path({str(Path(__file__).with_name("ask_transformers.py"))!r})["load"]
weights = load(sys.argv[1], ())[0].state_dict()
torch.save(weights, sys.argv[1] + "/pytorch_model.bin")
original = load(sys.argv[2], ())[0].state_dict()
assert weights.keys() == original.keys() and all(torch.equal(weights[name], original[name]) for name in weights)
"""


def run(*command, text=None):
    finished = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{finished.stderr[-3000:]}")
    return finished.stdout


def run_tfmp(*arguments, python=sys.executable):
    return run(python, "-m", "tfmp", *arguments)


def languages_of(model):
    return next((codes for name, codes in LANGUAGES.items() if name in Path(model).name), ())


def peer_says(peer, model, **request):
    return json.loads(run(peer, Path(__file__).with_name("ask_transformers.py"), model, text=json.dumps(request)))


def ask(peer, model, pairs, prefix, most_tokens, **more):
    return peer_says(peer, model, pairs=[(prefix + a, b) for a, b in pairs], most_tokens=most_tokens, **more)


def our_answers(folder, backend, pairs, translates):
    translator = tfmp.Translator(folder, backend=backend, device="cpu")
    sources, targets = map(list, zip(*pairs, strict=True))
    alone = [translator.score([source], [target])[0] for source, target in pairs]
    search = {"beam_size": 1, "max_output_length": GREEDY_TOKENS, "split_sentences": False}
    greedy = translator.translate(sources, **search) if translates else None
    return translator.score(sources, targets), alone, greedy


def compare(title, folder, backend, pairs, theirs):
    """In a process of its own, since Keras takes one backend a process."""
    from tfmp.checkpoints.trained import open_trained

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        packed, alone, greedy = pool.apply(our_answers, (folder, backend, pairs, "greedy" in theirs[0]))
    errors = [
        max(abs(ours - answer["score"]) for ours, answer in zip(each, theirs, strict=True)) for each in (packed, alone)
    ]
    longest = max(len(answer[side]) for answer in theirs for side in ("source_ids", "target_ids"))
    line = f"{title}, {backend}: off by at most {errors[0]:.5f} nats packed and {errors[1]:.5f} alone"
    line += f", up to {longest} tokens"
    # By their ids, since `transformers` leaves unknown and special tokens out of its text.
    target = open_trained(folder).tokenizers.target
    wanted = greedy and [each["greedy"] if target.chat else target.decode(each["greedy_ids"]) for each in theirs]
    print(
        line + (f"; {sum(map(str.__eq__, greedy, wanted))} of {len(pairs)} greedy outputs the same" if greedy else ""),
        flush=True,
    )
    assert max(errors) <= TOLERANCE and greedy == wanted


def with_long_pairs(folder, prefix):
    from tfmp.checkpoints.trained import open_trained

    tokenizers, pairs = open_trained(folder).tokenizers, list(PAIRS)
    for most in (LONGEST // 2, LONGEST):
        sides = []
        for index, (side, start) in enumerate(((tokenizers.source, prefix), (tokenizers.target, ""))):
            words = " ".join(pair[index] for pair in PAIRS * 20).split(" ")
            sides.append(
                next(
                    text
                    for count in range(most, 0, -1)
                    if len(side.encode([start + (text := " ".join(words[:count]))])[0]) < most - 1
                )
            )
        pairs.append(tuple(sides))
    return pairs


def lora_losses(parent, backend, folder, theirs):
    sys.path.insert(0, str(ROOT))
    from tests.pretrained import adapter_from_peft, losses_from
    from tfmp.checkpoints.trained import open_trained
    from tfmp.engines import Runtime, open_engine

    base, engine = open_trained(parent), open_engine(Runtime(backend, xla=backend == "jax"))
    return losses_from(engine, base, adapter_from_peft(base, folder), theirs, 160)


def fine_tune(work, preset, data):
    (work / "new.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS + NEW_PAIRS), encoding="utf-8")
    data |= {"train": {"path": "new.tsv"}, "max_length": 128}
    train = {"init_from": "parent", "max_steps": 3, "batch_tokens": 128, "effective_batch_tokens": 128}
    (work / "mine.yml").write_text(
        json.dumps({"data": data, "train": train, "optimizer": {"warmup_steps": 0}, "xla": False})
    )
    run_tfmp("train", "--config", f"{preset}.yml", work / "mine.yml", "--model_dir", work / preset, "--device", "cpu")
    return work / preset


def check_lora(peer, model, work, prefix, before):
    told, pairs = {"languages": languages_of(model)}, [(prefix + a, b) for a, b in (PAIRS[:2] + PAIRS[3:]) * 8]
    theirs = peer_says(peer, model, pairs=pairs, folder=str(work / "start"), **told)
    for backend in ("tensorflow", "jax"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            ours = pool.apply(lora_losses, (work / "parent", backend, work / "start", theirs))
        error = max(abs(a - b) for a, b in zip(ours, theirs["losses"], strict=True))
        print(f"{model}, {backend}: ten LoRA steps are off by at most {error:.6f} from PEFT's losses", flush=True)
        assert error <= 1e-3
    tuned = fine_tune(work, "lora", {})
    run_tfmp("export", "--model_dir", tuned, "--format", "peft", "--output_dir", work / "adapter")
    adapted = ask(peer, model, PAIRS, prefix, 0, adapter=str(work / "adapter"), **told)
    assert abs(before[0]["score"] - adapted[0]["score"]) > TOLERANCE
    compare(f"{model}, with an adapter that PEFT loaded", tuned, "tensorflow", PAIRS, adapted)


def check(peer, model, work):
    prefix, parent = "translate English to German: " if "t5" in Path(model).name else "", work / "parent"
    told = {"languages": languages_of(model)}
    languages = ("--source_language", "en", "--target_language", "de") if told["languages"] else ()
    prompt = ("--prompt", PROMPT) if Path(model).name.startswith((*LANGUAGE_MODELS, "SmolLM")) else ()
    run_tfmp("import_hf", "--model", model, "--output_dir", parent, "--source_prefix", prefix, *languages, *prompt)
    pairs = with_long_pairs(parent, prefix)
    theirs = ask(peer, model, pairs, prefix, GREEDY_TOKENS, **told)
    for backend in ("tensorflow", "jax"):
        compare(model, parent, backend, pairs, theirs)

    run_tfmp("export", "--model_dir", parent, "--format", "huggingface", "--output_dir", work / "back")
    assert ask(peer, work / "back", pairs, prefix, GREEDY_TOKENS, **told) == theirs
    run(peer, "-c", TO_PICKLE, work / "back", model)
    (work / "back" / "model.safetensors").unlink()
    run_tfmp("import_hf", "--model", work / "back", "--output_dir", work / "again", python=peer)
    first, second = (
        load_file(next(folder.glob("checkpoints/*/weights.safetensors"))) for folder in (parent, work / "again")
    )
    if "output.bias" not in first and "output.bias" in second:  # `transformers` fills in a BART's
        assert not second.pop("output.bias").any()
    assert first.keys() == second.keys() and all(first[name].tobytes() == second[name].tobytes() for name in first)
    print(f"{model}: its export gives the same answers and weights, and imports the same from a pickle", flush=True)
    if sum(weight.size for weight in first.values()) > MOST_TRAINED:
        return
    check_lora(peer, model, work, prefix, theirs)

    grows = "m2m" not in Path(model).name  # whose tokenizer in `transformers` cannot
    tuned = fine_tune(work, "finetune", {"extend_vocabulary": True, "special_tokens": ["<2el>"]} if grows else {})
    run_tfmp("export", "--model_dir", tuned, "--format", "huggingface", "--output_dir", work / "export")
    after = ask(peer, work / "export", PAIRS + NEW_PAIRS, prefix, 0, **told)
    assert all(abs(old["score"] - new["score"]) > TOLERANCE for old, new in zip(theirs[:2], after, strict=False))
    compare(f"{model}, extended, fine-tuned and exported", tuned, "tensorflow", PAIRS + NEW_PAIRS, after)


def opus_mt_or_its_like(peer, work):
    try:
        run_tfmp("import_hf", "--model", OPUS_MT, "--output_dir", work / "trial")
        return OPUS_MT
    except SystemExit as failure:
        if "the hub did not give" not in str(failure):
            raise
    print(f"{OPUS_MT} cannot be downloaded, so `transformers` builds a model like it, with random weights", flush=True)
    for index, name in enumerate(("source", "target")):
        (work / name).write_text(
            "\n".join(pair[index] for pair in [*demo_pairs("validation"), *PAIRS * 20]), encoding="utf-8"
        )
    run(
        peer,
        ROOT / "scripts" / "make_huggingface_fixtures.py",
        "--opus_sized",
        work / "opus_sized",
        work / "source",
        work / "target",
    )
    return work / "opus_sized"


if __name__ == "__main__":
    tiny = [str(FIXTURES / name) for name in ("bart", *LANGUAGES, *LANGUAGE_MODELS)]
    for name in sys.argv[2:] or [
        *tiny,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "facebook/bart-large-cnn",
        "google-t5/t5-small",
        "google/flan-t5-small",
        OPUS_MT,
    ]:
        with tempfile.TemporaryDirectory(prefix="check-") as scratch:
            check(
                sys.argv[1], opus_mt_or_its_like(sys.argv[1], Path(scratch)) if name == OPUS_MT else name, Path(scratch)
            )
