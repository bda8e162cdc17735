"""A model that has memorised its corpus writes it back byte for byte."""

import ctranslate2
import pytest
import sentencepiece

import tfmp
from tests.data.corpus_files import parallel_corpus
from tests.support import NO_DROPOUT, tiny_arguments

pytestmark = pytest.mark.engine
PAIRS = [
    (
        "terms",
        "die allgemeinen Bedingungen gelten ab heute f\u00fcr jede Bestellung und jede Lieferung an dich oder uns",
    ),
    ("thanks", "\u8c22\u8c22\uff0c\u518d\u89c1\uff01"),
    ("i go", "\u0645\u06cc\u200c\u0631\u0648\u0645"),
    ("the area", "5 m\u00b2 und \u00be kg"),
    ("stop", "Halte\u00a0!  l\u00e0\tbas "),
    ("markup", "<i>{1}</i> </s> <unk> \U0001f9d1\u200d\U0001f680"),
]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


@pytest.fixture(scope="module")
def memorised(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    corpus = parallel_corpus(folder, PAIRS)
    settings = (f"data.train=[{{source: {corpus.source}, target: {corpus.target}}}]", "data.vocab_size=360")
    settings += ("data.max_length=48", "train.batch_tokens=96", "train.max_steps=250", "train.log_every=250")
    settings += ("optimizer.learning_rate=0.01", "train.label_smoothing=0", *NO_DROPOUT)
    cli.ok("train", *tiny_arguments(folder / "run", *settings))
    return folder


@pytest.mark.slow("jax")
def test_translate_writes_it_back_whole(cli, memorised):
    outcome = cli.ok("translate", "--model_dir", memorised / "run", "--input", memorised / "train.en")
    assert outcome.out.encode() == (memorised / "train.de").read_bytes()
    assert "warning" not in outcome.err


def test_so_does_ctranslate2(cli, memorised, tmp_path):
    cli.ok("export", "--model_dir", memorised / "run", "--format", "ctranslate2", "--output_dir", tmp_path)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "sentencepiece.model"))
    results = ctranslate2.Translator(str(tmp_path)).translate_batch(pieces.encode(SOURCES, out_type=str), beam_size=1)
    assert [pieces.decode(result.hypotheses[0]) for result in results] == TARGETS


@pytest.mark.slow("jax")
def test_a_cut_is_told_and_any_bytes_make_one_line(memorised, capsys, monkeypatch):
    translator = tfmp.Translator(memorised / "run", device="cpu")
    (cut,) = translator.translate(SOURCES[:1], beam_size=1, max_output_length=3)
    assert TARGETS[0].startswith(cut) and len(cut) < 50
    assert "--max_output_length" in capsys.readouterr().err
    target = translator._loaded.tokenizers.target
    every_byte = target.decode([target.byte_ids[value] for value in (*range(256), *"\x85\u2028".encode(), 65)])
    monkeypatch.setattr(target, "decode", lambda ids: every_byte)
    (line,) = translator.translate(SOURCES[:1], beam_size=1)
    assert line.encode().decode().splitlines() == [line] and "\0" not in line
