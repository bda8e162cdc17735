"""Lines of several sentences, or of none, through a real model."""

import json

import pytest

import tfmp
from tests.data.corpus_files import parallel_corpus
from tests.support import tiny_config
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.data.demo import demo_pairs
from tfmp.tasks.seq2seq.plan import plan_run

pytestmark = pytest.mark.framework
PAIRS = sorted(demo_pairs("test")[:60], key=lambda pair: len(pair[0]))
FIRST, SECOND = (source for source, _ in PAIRS[:2])


@pytest.fixture(scope="module")
def translator(trained_run):
    return tfmp.Translator(trained_run, device="cpu")


def test_each_sentence_is_translated_and_the_spacing_kept(cli, trained_run, translator, tmp_path):
    first, second = translator.translate([FIRST, SECOND])
    line, expected = f" {FIRST}  {SECOND}", f" {first}  {second}"
    assert translator.translate([line]) == [expected] != translator.translate([line], split_sentences=False)
    (tmp_path / "en").write_text(line + "\n")
    (tmp_path / "de").write_text(expected + "\n")
    assert cli.ok("translate", "--model_dir", trained_run, "--input", tmp_path / "en").out == expected + "\n"
    arguments = ("evaluate", "--model_dir", trained_run, "--source", tmp_path / "en", "--target", tmp_path / "de")
    assert json.loads(cli.ok(*arguments, "--json").out)["chrf"] == pytest.approx(100)


def test_scores_add_up_and_each_draw_is_a_whole_line(translator):
    (line, *_), (first, *_), (second, *_) = translator.search([f"{FIRST}\t{SECOND}", FIRST, SECOND])
    assert line.log_probability == pytest.approx(first.log_probability + second.log_probability, abs=1e-3)
    (draws,) = translator.search([f"{FIRST}\t{SECOND}"], sampling_topk=1, n_best=3)
    assert [draw.text for draw in draws] == ["\t".join(translator.translate([FIRST, SECOND], sampling_topk=1))] * 3


def test_a_target_prefix_may_run_over_several_sentences(translator, capsys):
    prefix = f"{PAIRS[5][1]}  {PAIRS[6][1].split()[0]}"
    (found,) = translator.translate([f"{FIRST} {SECOND}\t{FIRST}"], target_prefix=[prefix])
    second, third = translator.translate([SECOND, FIRST], target_prefix=[prefix.split()[-1], ""])
    assert found == f"{PAIRS[5][1]}  {second}\t{third}" and "length limit" not in capsys.readouterr().err


@pytest.mark.parametrize("prefix", [None, "We "])
def test_a_line_with_nothing_visible_never_reaches_the_model(translator, prefix):
    lines = ["\u200b", "\ufeff \u200f", "\u00ad", "\u3164", "\0"]
    assert translator.translate(lines, source_prefix=prefix) == [""] * len(lines)


@pytest.mark.parametrize(
    ("joined", "stated", "splits"), [(1, (), True), (2, (), False), (2, ("decoding.split_sentences=true",), True)]
)
def test_the_corpus_decides_whether_a_run_splits_and_gives_it_its_prefix(tmp_path, joined, stated, splits):
    pairs = [tuple(map(" ".join, zip(*PAIRS[at : at + joined], strict=True))) for at in range(40)]
    corpus = parallel_corpus(tmp_path, pairs)
    keys = f"data.train=[{{source: {corpus.source}, target: {corpus.target}, source_prefix: 'Do it. '}}]"
    config = tiny_config(keys, "data.eval=null", "data.max_length=128", "train.batch_tokens=128", *stated)
    decoding = plan_run(config, RunDirectory(tmp_path / "run"), False).config.decoding
    assert (decoding.split_sentences, decoding.source_prefix) == (splits, "Do it. ")


def test_a_run_of_several_directions_is_not_evaluated_without_one(tmp_path):
    corpora = ", ".join(f"{{generated: demo, source_prefix: '<2{code}> '}}" for code in ("de", "fr"))
    with pytest.raises(tfmp.TfmpError, match=r"Pair 1 of .* <2de>, <2fr>"):
        plan_run(tiny_config(f"data.train=[{corpora}]"), RunDirectory(tmp_path / "run"), True)
