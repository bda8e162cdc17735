"""Where a stored run goes on, when its corpus is the same, is read otherwise, or was changed."""

import json
import os
import shutil
import time

import pytest

from tests.data.corpus_files import as_tmx, as_tsv, save
from tests.support import FIXTURES, tiny_config
from tfmp.checkpoints.manifest import Manifest
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import write_checkpoint
from tfmp.data.demo import demo_pairs
from tfmp.data.stream import Cursor
from tfmp.errors import InputError
from tfmp.files import digest_of
from tfmp.tasks.seq2seq.plan import plan_run

PAIRS = demo_pairs("validation")[:40]
CURSOR, EPOCH_START = Cursor(epoch=2, row=3, rows_taken=50), Cursor(epoch=2, rows_taken=50)
WITH_VARIABLES = as_tmx([(f"{source}<ph>{{0}}</ph>", target) for source, target in PAIRS], quote=str)
HOUR_AGO = time.time() - 3600


def config_of(corpus, *settings):
    model = FIXTURES / "format_1" / "run" / "sentencepiece.model"
    given = (f"model_dir={corpus.parent}/run", f"data.train=[{{path: {corpus}}}]", f"data.sentencepiece_model={model}")
    return tiny_config(*given, "data.max_length=64", *settings)


def plan(corpus, *settings):
    return plan_run(config_of(corpus, *settings), RunDirectory(corpus.parent / "run"), with_eval=False)


def store(planned):
    planned.manifest.progress.step, planned.manifest.progress.cursor = 7, CURSOR
    planned.run.write_setup(planned.config, planned.tokenizers)
    write_checkpoint(planned.run.step_folder(7), planned.manifest, {})


def store_in_format_1(corpus, content, *settings, as_it_was_read=None, data_version=2):
    """A run of an hour ago, on a corpus that is older still."""
    save(corpus, as_it_was_read or content)
    planned = plan(corpus, *settings, "data.filters={eval_overlap: false, markers: false}")
    planned.config = config_of(corpus, *settings, "data.filters.eval_overlap=false")
    store(planned)
    old = planned.manifest.model_dump(mode="json", include=set(Manifest.model_fields) - {"corpora", "defaults"})
    old |= {"format": 1, "data_version": data_version, "data": digest_of(planned.dataset.identity[:3])}
    save(planned.run.step_folder(7) / "checkpoint.json", json.dumps(old | {"digest": digest_of(old)}))
    save(planned.run.metrics_file, json.dumps({"event": "start", "step": 0, "time": HOUR_AGO}) + "\n")
    os.utime(planned.run.metrics_file, (HOUR_AGO, HOUR_AGO))
    os.utime(save(corpus, content), (HOUR_AGO - 5, HOUR_AGO - 5))
    return corpus


@pytest.mark.parametrize("data_version", [1, 2])
def test_unchanged_rows_resume_exactly_and_keep_their_defaults_for_good(tmp_path, capsys, data_version):
    leaking = as_tsv([*PAIRS, demo_pairs("test")[0]])
    corpus = store_in_format_1(tmp_path / "a.tsv", leaking, data_version=data_version)
    for _ in ("as it was stored", "once it is stored anew"):
        planned = plan(corpus)
        assert (planned.manifest.progress.cursor, planned.dataset.pairs_kept) == (CURSOR, 41)
        assert planned.config.decoding.early_stop == (data_version == 1)
        store(planned)
    assert "otherwise" not in capsys.readouterr().err
    assert not plan(corpus, "decoding.early_stop=false").config.decoding.early_stop


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_misread_corpus_goes_on_read_rightly_and_says_so(tmp_path, capsys, is_copied):
    (tmp_path / "old").mkdir()
    corpus = store_in_format_1(tmp_path / "old" / "a.tmx", WITH_VARIABLES, as_it_was_read=as_tmx(PAIRS))
    if is_copied:
        corpus = shutil.copytree(corpus.parent, tmp_path / "new", copy_function=shutil.copy) / corpus.name
    planned = plan(corpus)
    assert (planned.manifest.progress.step, planned.manifest.progress.cursor) == (7, EPOCH_START)
    assert "now read or filtered otherwise" in capsys.readouterr().err


def test_a_corpus_that_loses_its_markers_goes_on_however_new_its_file_is(tmp_path):
    corpus = store_in_format_1(tmp_path / "a.tsv", as_tsv([*PAIRS, ("A sentence.", "__NULL__")]))
    corpus.touch()
    planned = plan(corpus)
    assert (planned.manifest.progress.cursor, planned.dataset.pairs_kept) == (EPOCH_START, 40)


def test_a_much_repeated_corpus_of_the_first_release_begins_its_epoch_again(tmp_path):
    tiny = save(tmp_path / "b.tsv", as_tsv(PAIRS[:1]))
    os.utime(tiny, (0, 0))
    both = f"data.train=[{{path: {tmp_path}/a.tsv, weight: 1}}, {{path: {tiny}, weight: 9}}]"
    corpus = store_in_format_1(tmp_path / "a.tsv", as_tsv(demo_pairs("validation")), both, data_version=1)
    assert plan(corpus, both).manifest.progress.cursor == EPOCH_START


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize("setting", [None, "data.max_length=60", "data.train.0.reverse=true", "seed=9"])
def test_what_the_user_changed_is_refused(tmp_path, is_format_1, setting):
    corpus = save(tmp_path / "a.tmx", WITH_VARIABLES)
    if is_format_1:
        store_in_format_1(corpus, WITH_VARIABLES, as_it_was_read=as_tmx(PAIRS))
    else:
        store(plan(corpus))
    if not setting:
        save(corpus, as_tmx(PAIRS[1:]))
    with pytest.raises(InputError, match="cannot resume exactly"):
        plan(corpus, *filter(None, [setting]))


def test_a_new_evaluation_set_leaves_training_without_a_refusal(tmp_path):
    corpus, held_out = save(tmp_path / "a.tsv", as_tsv(PAIRS)), save(tmp_path / "val.tsv", as_tsv(PAIRS[:2]))
    store(plan(corpus))
    planned = plan(corpus, f"data.eval={{path: {held_out}}}")
    assert (planned.manifest.progress.cursor, planned.dataset.pairs_kept) == (EPOCH_START, 38)
