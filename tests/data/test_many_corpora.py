"""Sizes that must not end in a traceback, a crawl or a full memory."""

import json
import resource
import subprocess
import sys

import numpy as np

from tests.data.corpus_files import parallel_corpus, prepare_arguments, save
from tests.support import ROOT
from tfmp.config import DataConfig
from tfmp.data import identity, tokenizer_training
from tfmp.data.dataset import prepare_dataset
from tfmp.data.demo import demo_pairs
from tfmp.data.stream import Cursor, RowStream
from tfmp.data.tokenizer_training import tokenizers_for

TEXT = demo_pairs("test")


def test_more_corpora_than_files_may_be_open(tmp_path):
    for number, pair in enumerate(TEXT):
        save(tmp_path / f"{number}.tsv", "\t".join(pair) + "\n")
    arguments = prepare_arguments(tmp_path, *(f"path: {number}.tsv" for number in range(len(TEXT))))
    finished = subprocess.run(
        [sys.executable, "-m", "tfmp", *arguments, "--json"],
        cwd=ROOT,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert json.loads(finished.stdout)["pairs_kept"] == len(TEXT)


def test_a_batch_is_one_gather_a_side_however_many_corpora_it_draws_on(tmp_path):
    class Counted(np.ndarray):
        gathers = 0

        def __getitem__(self, index):
            Counted.gathers += 1
            return self.view(np.ndarray)[index]

    corpora = tuple(parallel_corpus(tmp_path, TEXT[start::50], f"part{start}") for start in range(50))
    data = DataConfig(train=corpora, vocab_size=500)
    tokenizers = tokenizers_for(data)
    dataset, _ = prepare_dataset(data, tokenizers)
    source = dataset.corpus.source
    assert [tokenizers.source.decode(source[span.start].tolist()) for span in dataset.corpus.spans()] == [
        text for text, _ in TEXT[:50]
    ]
    source.ids = source.ids.view(Counted)
    RowStream(dataset, 1, Cursor()).take(8)
    assert Counted.gathers == 1


def test_long_rows_are_tokenised_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_training, "_SAMPLE_CHARACTERS", 100_000)
    long_pair = tuple(" ".join(side) for side in zip(*TEXT[:100], strict=True))
    data = DataConfig(train=(parallel_corpus(tmp_path, [long_pair] * 400),), vocab_size=400, max_length=8000)
    assert 90_000 < sum(map(len, tokenizer_training._sample(data))) <= 100_000
    tokenizers = tokenizers_for(data)
    encode, sizes = tokenizers.source.encode, []
    monkeypatch.setattr(tokenizers.source, "encode", lambda lines: sizes.append(sum(map(len, lines))) or encode(lines))
    assert prepare_dataset(data, tokenizers)[0].pairs_kept == 400
    assert max(sizes) < 1_100_000 < sum(sizes) / 2


def test_a_damaged_digest_file_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TFMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(identity, "_REMEMBER_ABOVE_BYTES", 0)
    corpus = parallel_corpus(tmp_path, TEXT)
    digest = identity.corpus_digest(corpus, DataConfig())
    for memo, damage in zip(tmp_path.glob("digests/*"), (b"\xff\xfe", b""), strict=True):
        save(memo, damage)
    assert identity.corpus_digest(corpus, DataConfig()) == digest
