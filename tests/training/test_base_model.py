import numpy as np
import pytest

from tests.pretrained import imported
from tfmp.api.configs import read_config
from tfmp.checkpoints.trained import open_trained
from tfmp.config import dump_config, load_config
from tfmp.errors import InputError
from tfmp.tasks.seq2seq.base_model import inherited_weights
from tfmp.tasks.seq2seq.tokenizer_choice import choose_tokenizers


def test_an_extended_vocabulary_keeps_every_old_weight_and_gives_each_new_token_its_own_row(tmp_path):
    parent = open_trained(imported("flan_t5", tmp_path / "parent"))
    (tmp_path / "new.tsv").write_text(f"one\t{''.join(map(chr, range(0x4E00, 0x4E64)))}\n", encoding="utf-8")
    data = {"train": {"path": tmp_path / "new.tsv"}, "extend_vocabulary": True}
    config = read_config({"data": data, "train": {"init_from": tmp_path / "parent"}})
    tokenizers, old = choose_tokenizers(config), len(parent.tokenizers.target)
    weights = inherited_weights(config, tokenizers)[0]
    assert len(tokenizers.target) == old + 100
    for name, before in parent.weights.items():
        is_grown = name in ("target_embedding.table", "output.table")
        assert np.array_equal(*(x[: old if is_grown else None] for x in (before, weights[name])))
        assert not is_grown or len(np.unique(weights[name][old : old + 100], axis=0)) == 100


def test_the_parent_s_prefix_goes_to_every_corpus_that_states_none(tmp_path):
    parent = imported("t5", tmp_path / "parent", "--source_prefix", "to German: ")
    data = {"train": [{"path": "a.tsv"}, {"path": "b.tsv", "source_prefix": ""}], "eval": {"path": "c.tsv"}}
    config = read_config({"data": data, "train": {"init_from": parent}})
    assert [corpus.source_prefix for corpus in (*config.data.train, config.data.eval)] == [
        "to German: ",
        "",
        "to German: ",
    ]
    assert (config.decoding.source_prefix, config.model.positions) == ("to German: ", "relative")


def test_evaluation_sets_are_stored_as_they_were_given(tmp_path):
    for sets in ({"path": "a.tsv"}, [{"name": "a", "path": "a.tsv"}, {"name": "b", "path": "b.tsv"}]):
        config = load_config([{"data": {"eval": sets}}])
        (tmp_path / "config.yml").write_text(dump_config(config))
        assert load_config([tmp_path / "config.yml"]).data.eval == config.data.eval


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ("eval:\n  - {name: a, path: a.tsv}\n  - {path: b.tsv}", ":4: each of several evaluation sets needs a name"),
        ("eval:\n  - {name: a, path: a.tsv}\n  - {name: a, path: b.tsv}", ":4: two evaluation sets are named 'a'"),
        ("eval:\n  - {name: a, pth: a.tsv}", ":3: unknown key `data.eval.0.pth`. Did you mean `path`"),
        ("eval:\n    pth: a.tsv", ":3: unknown key `data.eval.pth`"),
        ("train:\n  - {name: a, path: a.tsv}", ":3: only the sets of `data.eval`"),
        ("extend_vocabulary: true", ":2: `data.extend_vocabulary` extends the tokenizer of `train.init_from`"),
    ],
)
def test_mistakes_are_refused_with_their_line(data, named, tmp_path):
    (tmp_path / "mine.yml").write_text(f"data:\n  {data}\n")
    with pytest.raises(InputError) as refusal:
        load_config([tmp_path / "mine.yml"])
    assert named in str(refusal.value)


def test_a_run_whose_corpora_all_state_another_prefix_keeps_that_one_and_an_import_s_dropout(tmp_path):
    parent = imported("marian", tmp_path / "parent", "--source_prefix", ">>deu<< ")
    for stated, kept in (([">>ell<< "], ">>ell<< "), ([">>ell<< ", ">>fra<< "], None), ([""], None)):
        corpora = [{"path": "a.tsv", "source_prefix": prefix} for prefix in stated]
        config = read_config({"data": {"train": corpora}, "train": {"init_from": parent}, "model": {"dropout": 0.3}})
        assert config.decoding.source_prefix == kept
    assert (config.model.dropout, config.model.attention_dropout) == (0.3, 0)


def test_r_drop_is_refused_where_the_parent_leaves_no_dropout(tmp_path):
    train = {"init_from": imported("marian", tmp_path / "parent"), "rdrop_weight": 1}
    with pytest.raises(InputError, match=r"parent: `train\.rdrop_weight`"):
        read_config({"train": train, "model": {"dropout": 0}})


@pytest.mark.parametrize(
    ("data", "train", "named"),
    [
        ({}, {"freeze": ["target_embedding"]}, "would leave them random"),
        ({"source_end_token": False}, {}, "source_end_token"),
    ],
)
def test_an_extension_that_could_not_work_is_refused(data, train, named, tmp_path):
    (tmp_path / "new.tsv").write_text("one\t\u03a9\n", encoding="utf-8")
    data = data | {"train": {"path": tmp_path / "new.tsv"}, "extend_vocabulary": True}
    config = read_config({"data": data, "train": train | {"init_from": imported("t5", tmp_path / "parent")}})
    with pytest.raises(InputError, match=named):
        inherited_weights(config, choose_tokenizers(config))
