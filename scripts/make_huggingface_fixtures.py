#!/usr/bin/env python3
"""Makes tests/fixtures/huggingface: tiny models that `transformers` built and trained, and what it says of some pairs.

It needs PyTorch, `transformers`, PEFT and SentencePiece, and not tfmp. Give names to make only those models.
With `--opus_sized DIR SOURCE TARGET` it builds one model with the configuration of OPUS-MT's instead, with random
weights and a tokenizer for those two text files.
"""

import argparse
import io
import json
import random
import runpy
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import language_model_fixtures
import sentencepiece
import tokenizers
import torch
import transformers

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures" / "huggingface"
WORDS = dict(
    zip(
        "one two three four five red green big small dog cat house tree runs sleeps and".split(),  # noqa: SIM905
        "eins zwei drei vier fünf rot grün groß klein Hund Katze Haus Baum läuft schläft und".split(),  # noqa: SIM905
        strict=True,
    )
)
OPUS_MT = {"activation_function": "swish", "scale_embedding": True, "max_position_embeddings": 512}
OPUS_MT_VOCABULARY = 58_101
TINY_T5 = {"d_model": 32, "d_ff": 32, "num_layers": 2, "relative_attention_max_distance": 40, "dropout_rate": 0.0}
NAMES = ("marian", "t5", "flan_t5", "bart", "mbart", "m2m_100", "nllb", *language_model_fixtures.NAMES)
PEER = runpy.run_path(str(ROOT / "tests" / "acceptance" / "ask_transformers.py"))
# English and German. These models also learn to copy, when they are told to write English.
LANGUAGES = {"mbart": ("en_XX", "de_DE"), "m2m_100": ("en", "de"), "nllb": ("eng_Latn", "deu_Latn")}

Pairs = list[tuple[str, str]]


def some_pairs(lengths: Sequence[int], seed: int, prefix: str) -> Pairs:
    generator = random.Random(seed)
    sentences = (generator.choices(list(WORDS), k=length) for length in lengths)
    return [(f"{prefix}{' '.join(words)}.", f"{' '.join(map(WORDS.__getitem__, words))}.") for words in sentences]


def train_pieces(lines: Sequence[str], path: Path, size: int, **ids: Any) -> list[tuple[str, float]]:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=size, hard_vocab_limit=False, minloglevel=2, **ids
    )
    path.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(str(path))
    return [(pieces.id_to_piece(index), pieces.get_score(index)) for index in range(pieces.vocab_size())]


def marian(
    folder: Path, pairs: Pairs, hidden: int, layers: int, heads: int, ffn: int, size: int, **options: Any
) -> Any:
    """As OPUS-MT lays it out: </s> and <unk> come first, <pad> is last, and its zero row starts the decoder."""
    sides = [
        train_pieces([pair[index] for pair in pairs], folder / f"{side}.spm", 32_000, **options)[3:]
        for index, side in enumerate(("source", "target"))
    ]
    tokens = ["</s>", "<unk>", ">>deu<<", *sorted({piece for side in sides for piece, _ in side})]
    tokens += [*(f"\u2581filler{index}" for index in range(size - len(tokens) - 1)), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    transformers.MarianTokenizer(*files, source_lang="en", target_lang="de").save_pretrained(folder)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": ffn}
    padding = len(tokens) - 1
    config = transformers.MarianConfig(
        vocab_size=len(tokens),
        d_model=hidden,
        pad_token_id=padding,
        decoder_start_token_id=padding,
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()},
        init_std=0.02 if size < OPUS_MT_VOCABULARY else 0.05,  # untrained, it needs larger weights to attend sharply
        **OPUS_MT,
    )
    model = transformers.MarianMTModel(config)
    model.final_logits_bias.normal_(std=0.3)
    model.generation_config.update(bad_words_ids=[[padding]], num_beams=4)
    return model


def t5(folder: Path, pairs: Pairs, is_flan: bool) -> Any:
    """The plain one has spiece.model alone, as early models do. The other has tokenizer.json alone, as new ones do."""
    lines, ids = [text for pair in pairs for text in pair], {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    pieces = train_pieces(lines, folder / "spiece.model", 200, **ids, **small_rules(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 4}))
    options: dict[str, Any] = {"num_heads": 4, "d_kv": 8}
    if is_flan:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "spiece.model").unlink()
        options = {"num_heads": 3, "d_kv": 6, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    config = transformers.T5Config(vocab_size=len(pieces) + 9, decoder_start_token_id=0, **TINY_T5, **options)
    model = transformers.T5ForConditionalGeneration(config)
    if is_flan:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) * 0.2)
    return model


def fairseq_tokenizer(name: str, folder: Path, lines: Sequence[str]) -> Any:
    """From the files that the public model has. Those of mBART-50 are left without a tokenizer.json, as its are."""
    if name == "bart":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(lines, 340, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
        trained.save_model(str(folder))
        tokenizer = transformers.BartTokenizer.from_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return tokenizer
    path, kind = folder / "sentencepiece.bpe.model", "unigram" if name == "mbart" else "bpe"
    pieces = train_pieces(lines, path, 160, model_type=kind, **small_rules(folder))
    if name == "mbart":
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "MBart50Tokenizer"}))
        return transformers.AutoTokenizer.from_pretrained(folder)
    if name == "nllb":
        codes = ["deu_Latn", "eng_Latn", "fra_Latn", "zho_Hans", "zho_Hant"]
        tokenizer = transformers.NllbTokenizer.from_pretrained(folder, extra_special_tokens=codes)
        path.unlink()
    else:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(piece for piece, _ in pieces[3:])]
        (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
        tokenizer = transformers.M2M100Tokenizer(str(folder / "vocab.json"), str(path))
    tokenizer.save_pretrained(folder)
    return tokenizer


def fairseq(name: str, folder: Path, pairs: Pairs) -> Any:
    tokenizer = fairseq_tokenizer(name, folder, [text for pair in pairs[:500] for text in pair])
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 32}
    keys: dict[str, Any] = {f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in sizes.items()}
    # As in the public models, BART has no row for the mask, and the others have rows that no token has.
    keys["vocab_size"] = len(tokenizer) + {"bart": -1, "m2m_100": 108}.get(name, 2 * (name == "nllb"))
    keys |= {"d_model": 32, "max_position_embeddings": 320, "dropout": 0.0, "attention_dropout": 0.0}
    keys |= {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "decoder_start_token_id": 2, "init_std": 0.1}
    kind = {"bart": "Bart", "mbart": "MBart"}.get(name, "M2M100")
    config = getattr(transformers, f"{kind}Config")(**keys, scale_embedding=name != "bart")
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
    if name == "bart":
        model.final_logits_bias.normal_(std=0.3)
        model.generation_config.update(forced_bos_token_id=0)
    return model


def small_rules(folder: Path) -> dict[str, Any]:
    """One rule, that a no-break space is a space, in place of NFKC's 240 kB."""
    (rules := folder.parent / "rules.tsv").write_text("A0\t20\n")
    return {"normalization_rule_tsv": str(rules)}


def train_briefly(model: Any, folder: Path, pairs: Pairs, languages: Sequence[str]) -> None:
    """So that every weight matters, and translations end."""
    tokenizer, optimizer = (
        transformers.AutoTokenizer.from_pretrained(folder),
        torch.optim.Adam(model.parameters(), 5e-3),
    )
    for first in range(0, len(pairs), 32):
        sources, targets = map(list, zip(*pairs[first : first + 32], strict=True))
        if languages:
            copies = first % 128 == 0
            tokenizer.src_lang, tokenizer.tgt_lang = languages[0], languages[not copies]
            targets = sources if copies else targets
        model(**PEER["batch_of"](model, tokenizer, list(zip(sources, targets, strict=True)))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def make_fixture(name: str) -> None:
    folder, prefix = FIXTURES / name, ">>deu<< " if name == "marian" else ""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    pairs = some_pairs([1, 2, 3, 4] * 4000, 0, prefix)
    if name == "marian":
        bare = [(source.removeprefix(prefix), target) for source, target in pairs]
        model = marian(folder, bare, 32, 2, 4, 32, 0, **small_rules(folder))
    elif name in language_model_fixtures.NAMES:
        lines = [text for pair in pairs[:500] for text in (*pair, PEER["PROMPT"], "user assistant")]
        model = language_model_fixtures.language_model(name, folder, lines)
        model.config.save_pretrained(folder)
    else:
        model = t5(folder, pairs, is_flan=name == "flan_t5") if "t5" in name else fairseq(name, folder, pairs)
    (FIXTURES / "rules.tsv").unlink(missing_ok=True)
    train_briefly(model, folder, pairs, languages := LANGUAGES.get(name, ()))
    model.save_pretrained(folder)
    asked = some_pairs([1, 2, 3, 4, 4, 9, 290 if name in NAMES[:3] else 90], 1, prefix)
    asked.append((f"{prefix}two  red\u00a0dog \u03a9{' ' * (name != 'nllb')}", "zwei \u03a9 Hund"))
    asked.append((f"{prefix}one {'<extra_id_1>' if name in NAMES[:3] else 'xy'} cat", "eins Katze"))
    answers = PEER["answers"](folder, asked, 12, languages)
    (FIXTURES / f"{name}.jsonl").write_text("".join(json.dumps(answer) + "\n" for answer in answers))
    if name == "nllb":
        pairs = [(source, target.replace(" ", " und ")) for source, target in some_pairs([2, 3, 4] * 10, 2, "")]
        trained = PEER["lora_steps"](folder, pairs, FIXTURES / "nllb_lora", languages)
        (FIXTURES / "nllb_lora" / "steps.json").write_text(json.dumps(trained))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opus_sized", type=Path, nargs=3, metavar=("DIR", "SOURCE", "TARGET"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.opus_sized is None:
        for name in options.names or NAMES:
            make_fixture(name)
        return
    folder, *texts = options.opus_sized
    folder.mkdir(parents=True)
    sources, targets = (path.read_text(encoding="utf-8").split("\n") for path in texts)
    marian(folder, list(zip(sources, targets, strict=True)), 512, 6, 8, 2048, OPUS_MT_VOCABULARY).save_pretrained(
        folder
    )


if __name__ == "__main__":
    main()
