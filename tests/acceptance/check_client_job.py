#!/usr/bin/env python3
"""Adapts t5-small to a made-up client, delivers its XLIFF job, and measures codes and terms.

Usage: check_client_job.py BASE_RUN MULTI30K WORK, where BASE_RUN is t5-small as imported with its prefix.
The client's memory is Multi30k with formatting and variables put around the words that the two sides share, and its
glossary is those words. A model that WORK already has is not trained again.
"""

import json
import random
import re
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.sax.saxutils import escape

import sacrebleu
from lxml import etree

import tfmp
from tfmp.data.codes import find_codes
from tfmp.data.glossary import Glossary

LANGUAGES = ("en", "de")
STEPS, SEGMENTS = 150, 200
SEEDS = (1, 2)  # BLEU is their mean, since the order of the batches alone moves it
# Chosen by a model, as words that t5-small would not write. `unseen_terms` makes sure that training has none.
NEW_TERMS = {
    "bicycle": "Velo",
    "bike": "Drahtesel",
    "guitar": "Klampfe",
    "hat": "Filzdeckel",
    "jacket": "Joppe",
    "beach": "Gestade",
    "sidewalk": "Trottoir",
    "bench": "Ruhebank",
    "car": "Kraftwagen",
    "horse": "Gaul",
    "boat": "Nachen",
    "table": "Anrichte",
    "camera": "Knipse",
    "snow": "Firn",
    "grass": "Grasnarbe",
    "dress": "Dirndlkleid",
    "stage": "Estrade",
    "toy": "Spielding",
    "helmet": "Kopfpanzer",
    "pool": "Bassin",
    "crowd": "Menschenauflauf",
    "wall": "Brandmauer",
    "ocean": "Weltmeer",
    "truck": "Camion",
    "puppy": "Hundekind",
}
WORD_CODES = ["{0}", "%1$s", "{name}", "https://example.org/a?b=1&c", "help@example.org", "%d"]


def run_tfmp(*arguments):
    subprocess.run([sys.executable, "-m", "tfmp", *map(str, arguments), "--device", "cpu"], check=True)


def read(folder, stem):
    sides = ((folder / f"{stem}.{each}").read_text(encoding="utf-8").split("\n")[:-1] for each in LANGUAGES)
    return list(zip(*sides, strict=True))


def shared_words(pairs):
    """An English word and the German noun that mostly comes with it, by Dice's coefficient."""
    words = [(set(re.findall(r"\b[a-z]{3,}\b", a)), set(re.findall(r"(?<= )[A-Z]\w{2,}", b))) for a, b in pairs]
    alone = [Counter(word for pair in words for word in pair[side]) for side in (0, 1)]
    both = Counter((a, b) for sources, targets in words for a in sources for b in targets)
    found = {}
    for (a, b), count in both.most_common():
        if count >= 3 and 2 * count >= 0.5 * (alone[0][a] + alone[1][b]) and a.removesuffix("s") not in NEW_TERMS:
            found.setdefault(a, b)
    return found


def write_memory(path, pairs, words, generator):
    units = []
    for pair in pairs:
        texts = list(map(escape, pair))
        both = [(a, words[a]) for a in re.findall("[a-z]+", pair[0]) if re.search(rf"\b{words.get(a, '#')}\b", pair[1])]
        if both and generator.random() < 0.1:
            forms = ['<bpt i="1" x="1">&lt;b&gt;</bpt>{}<ept i="1">&lt;/b&gt;</ept>'] * 2 + ['<ph x="1">{{0}}</ph>']
            form, chosen = generator.choice(forms), generator.choice(both)
            texts = [
                re.sub(rf"\b{word}\b", form.format(word), text, count=1)
                for text, word in zip(texts, chosen, strict=True)
            ]
        sides = (f'<tuv xml:lang="{each}"><seg>{text}</seg></tuv>' for each, text in zip(LANGUAGES, texts, strict=True))
        units.append(f"<tu>{''.join(sides)}</tu>\n")
    path.write_text(f'<tmx version="1.4"><header/><body>\n{"".join(units)}</body></tmx>', encoding="utf-8")


def write_job(path, pairs, generator):
    units = []
    for number, (source, _) in enumerate(pairs[:SEGMENTS]):
        words = escape(source).split()
        first, last = sorted(generator.randrange(len(words)) for _ in range(2))
        if number % 3 == 0:  # a pair inside a pair
            words[last] = f'<bpt id="2">&lt;i&gt;</bpt>{words[last]}<ept id="2">&lt;/i&gt;</ept>'
        words[first], opening = f'<g id="1">{words[first]}', words[first]
        words[last] += "</g>"
        extra = '<x id="3"/>' if opening.istitle() else escape(generator.choice(WORD_CODES))
        words.insert(generator.randrange(len(words)), f"({extra})" if number % 2 else f"at {extra}")
        units.append(f'  <trans-unit id="{number}">\n   <source>{" ".join(words)}</source>\n  </trans-unit>\n')
    header = '<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">\n'
    header += '<file original="job" source-language="en" target-language="de" datatype="html"><body>\n'
    path.write_text(f"{header}{''.join(units)}</body></file></xliff>\n", encoding="utf-8")


def check_delivery(model, work):
    job, done, problems = work / "job.xlf", work / f"{model.name}.xlf", work / f"{model.name}.jsonl"
    run_tfmp(
        "translate", "--model_dir", model, "--input", job, "--output", done, "--problems", problems, "--beam_size", 1
    )
    assert re.sub(rb"\n *<target .*?</target>", b"", done.read_bytes()) == job.read_bytes()

    def codes_in(element):
        inline = [(each.tag, each.get("id")) for each in element.iterdescendants()]
        return Counter([*inline, *(code.text for code in find_codes(" ".join(element.itertext())))])

    units = list(etree.parse(done).iter("{*}trans-unit"))
    assert len(units) == SEGMENTS and all(codes_in(source) == codes_in(target) for source, target in units)
    flagged = [json.loads(line)["problems"] for line in problems.read_text(encoding="utf-8").splitlines()]
    repaired = sum(any(each["kind"] == "code" for each in line) for line in flagged)
    print(f"{model.name}: every code came out once; {repaired} of {SEGMENTS} segments needed a repair", flush=True)


def unseen_terms(pairs):
    text = " ".join(target for _, target in pairs).lower()
    return {term: translation for term, translation in NEW_TERMS.items() if translation.lower() not in text}


def main(base, corpus, work):
    work.mkdir(exist_ok=True)
    train, test = read(corpus, "train"), read(corpus, "test_2016_flickr")
    words, terms = shared_words(train), unseen_terms(train)
    for name, rows in (("seen.tsv", words), ("unseen.tsv", terms)):
        (work / name).write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in rows.items()), encoding="utf-8")
    write_memory(work / "memory.tmx", train, words, random.Random(0))
    write_job(work / "job.xlf", test, random.Random(0))
    for name, glossary in (("taught", "seen.tsv"), ("plain", None)):
        data = {"train": {"path": "memory.tmx"}, "glossary": glossary, "max_length": 64}
        data |= dict(zip(("source_language", "target_language"), LANGUAGES, strict=True))
        settings = {"data": data, "train": {"init_from": str(base.resolve()), "batch_tokens": 1024, "max_steps": STEPS}}
        (work / "mine.yml").write_text(json.dumps(settings))
        for seed in SEEDS:
            flags = ("--model_dir", work / f"{name}{seed}", "--seed", seed)
            run_tfmp("train", "--config", "finetune.yml", work / "mine.yml", *flags)
    for model in (base, work / "taught1"):
        check_delivery(model, work)

    glossary, bleu = Glossary(terms.items(), LANGUAGES), {}
    with_terms = [source for source, _ in test if glossary.find(source)]
    sources, references = zip(*(pair for pair in test if not glossary.find(pair[0])), strict=True)
    for name in (f"{kind}{seed}" for kind in ("taught", "plain") for seed in SEEDS):
        translator = tfmp.Translator(work / name, device="cpu")
        texts = translator.translate([*with_terms, *sources], glossary=work / "unseen.tsv", beam_size=1)
        (work / f"{name}.txt").write_text("\n".join(texts), encoding="utf-8")
        # Literally, and not by the product's own idea of an inflected form.
        used = [
            term.translations[0].lower() in text.lower()
            for source, text in zip(with_terms, texts, strict=False)
            for term in glossary.find(source)
        ]
        bleu[name] = sacrebleu.corpus_bleu(texts[len(with_terms) :], [references]).score
        print(f"{name}: {sum(used)} of {len(used)} terms appear; BLEU {bleu[name]:.2f} on {len(sources)} lines without")
        assert sum(used) >= 0.9 * len(used)
    fall = statistics.mean(bleu[f"plain{seed}"] - bleu[f"taught{seed}"] for seed in SEEDS)
    print(f"Teaching the marks costs {fall:.2f} BLEU")
    assert fall <= 0.5


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
