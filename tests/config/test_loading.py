from pathlib import Path

import pytest

from tests.support import ROOT
from tfmp.config import dump_config, load_config
from tfmp.errors import InputError

PRESETS = sorted(path.name for path in (ROOT / "configs").glob("*.yml"))


@pytest.fixture
def load(tmp_path):
    def load(*texts, overrides=(), flags=None):
        paths = [tmp_path / f"{number}.yml" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return load_config(paths, overrides, flags)

    return load


def refusal(load, *texts, **options):
    with pytest.raises(InputError) as caught:
        load(*texts, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("seed: 1\noptimizer:\n  learnig_rate: 1e-4\n", ("0.yml:3:", "`learning_rate`")),
        ("optimizer:\n  learnig_rate: null\n", ("0.yml:2:", "`learning_rate`")),
        ("seed: 1\nmax_steps: 5\n", ("0.yml:2:", "`train.max_steps`")),
        ("data:\n  train:\n    - path: a.tsv\n      heder: true\n", ("0.yml:4:", "`header`")),
        ("seed: 1\ndevice: cpu\nseed: 2\n", ("0.yml:3:", "duplicate key `seed`", "0.yml:1")),
        ("train:\n  max_steps: 10,000\n", ("0.yml:2:", "without commas")),
        ("optimizer:\n  learning_rate: nan\n", ("0.yml:2:", "finite")),
        ("precision: fp64\n", ("0.yml:1:", "'bf16'")),
        ("data:\n  eval: {path: a.x, format: xls}\n", ("0.yml:2:", "'tmx'")),
        ("data:\n  eval: {path: a.tsv, source_column: [1]}\n", ("0.yml:2:", "`data.eval.source_column`")),
    ],
)
def test_a_bad_key_or_value_is_refused_with_its_line(load, text, parts):
    message = refusal(load, text)
    assert all(part in message for part in parts), message


def test_values_mean_what_was_meant(load):
    in_file = load("optimizer: {learning_rate: 1e-4}\ntrain: {max_steps: 1e5}\ndata: {source_language: no}\nseed: 010")
    overrides = ["optimizer.learning_rate=1e-4", "train.max_steps=1e5", "data.source_language=no", "seed=010"]
    assert in_file == load(overrides=overrides)
    assert (in_file.optimizer.learning_rate, in_file.train.max_steps) == (0.0001, 100_000)
    assert (in_file.data.source_language, in_file.seed) == ("no", 10)


def test_sections_merge_and_corpora_are_replaced(load):
    config = load(
        "model: {heads: 4, dropout: 0.3}\ndata: {train: [{path: a.tsv}, {path: b.tsv}], eval: {source: a, target: b}}",
        "model: {heads: 2}\ndata: {train: [{path: c.tsv}], eval: {path: d.tsv}}",
    )
    assert (config.model.heads, config.model.dropout) == (2, 0.3)
    assert [corpus.path.name for corpus in config.data.train] == ["c.tsv"]
    assert config.data.eval.source is None


def test_null_unsets(load):
    text = "seed: 5\ndata: {eval: {generated: demo}}"
    assert load(text, "seed: null\ndata: {eval: ~}") == load(text, overrides=["seed=null", "data.eval=null"]) == load()


def test_flags_beat_overrides_which_beat_files(load):
    assert load("seed: 2", overrides=["seed=3"]).seed == 3
    assert load("seed: 2", overrides=["seed=3"], flags={"seed": 4}).seed == 4


@pytest.mark.parametrize(
    ("override", "part"),
    [("seed", "key=value"), ("train.max_step=1", "`max_steps`"), ("data.train.1.path=b", "has 1 entries")],
)
def test_a_bad_override_is_named(load, override, part):
    message = refusal(load, "data: {train: [{path: a.tsv}]}", overrides=[override])
    assert message.startswith(f"--set {override}:") and part in message


def test_paths_start_at_the_file_or_else_the_working_directory(load, tmp_path):
    config = load("data: {train: [{path: my data/a.tsv}, {path: x.tsv}]}", overrides=["data.train.1.path=b.tsv"])
    assert [corpus.path for corpus in config.data.train] == [tmp_path / "my data/a.tsv", Path.cwd() / "b.tsv"]
    assert load("model_dir: ~/run").model_dir == Path.home() / "run"


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("{precision: tf32, tf32: false}", "conflicts"),
        ("{backend: jax, xla: false}", "always compiles"),
        ("model: {heads: 7}", "must divide"),
        ("model: {kv_heads: 3}", "(3) must divide `model.heads`"),
        ("model: {positions: rotary, head_size: 7}", "in pairs"),
        ("model: {type: lstm, ffn_size: 8}", "no effect on lstm"),
        ("train: {batch_tokens: 64}", "holds no row"),
        ("train: {batch_tokens: auto}", "effective_batch_tokens"),
        ("train: {average_last: 9}", "keep_checkpoints"),
        ("train: {rdrop_weight: 1}\nmodel: {dropout: 0, attention_dropout: 0, ffn_dropout: 0}", "model.dropout"),
        ("data: {source_vocabulary: a}", "other side"),
        ("data: {train: [{path: a.tsv, weight: 1}, {path: b.tsv}]}", "all or none"),
        ("data: {eval: {source: a}}", "exactly one"),
        ("data: {eval: {path: a.tsv, source: en, target: de}}", "use `source_column`"),
        ("data: {eval: {tfds: a}}", "source_language"),
        ("data: {eval: {path: a.gz}}", "Add `format`"),
        ("data: {eval: {path: a.tsv, split: test}}", "`split` has no effect"),
        ("data: {eval: {path: a.tmx, header: true}}", "`header` has no effect"),
        ("data: {eval: {source: a, target: b, format: tsv}}", "`format` has no effect"),
        ("data: {eval: {path: a.tsv, source_column: 1}}", "go together"),
        ("data: {eval: {path: a.tsv, source_column: 0, target_column: 1}}", "count from 1"),
        ("data: {eval: {path: a.tsv, source_column: a, target_column: a}}", "the same"),
        ("data: {eval: {path: a.json, source_column: 1, target_column: 2}}", "only tables and workbooks"),
        ("data: {eval: {path: a.tsv, source_column: a, target_column: b, header: false}}", "no names"),
        ("data: {eval: {path: a.csv, delimiter: ab}}", "one punctuation mark"),
        ("data: {eval: {path: a.csv, encoding: zlib}}", "no known encoding"),
    ],
)
def test_impossible_combinations_are_refused(load, text, part):
    message = refusal(load, text)
    assert "0.yml:1:" in message and part in message


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_loads_by_name_and_survives_a_dump(load, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    config = load_config([name])
    assert name in ("finetune.yml", "lora.yml") or (config.data.train and config.model_dir.is_relative_to(tmp_path))
    assert load(dump_config(config)) == config


def test_every_corpus_key_survives_a_dump(load):
    config = load(
        "data:\n  source_language: no\n  train:\n"
        "  - {path: 'a: b.txt', format: csv, delimiter: ';', header: false, source_column: 3, target_column: 1}\n"
        "  - {path: a.tmx.gz, source_column: no, target_column: de, skip_bad_rows: true, encoding: cp1252}\n"
    )
    assert [corpus.source_column for corpus in config.data.train] == [3, "no"]
    assert load(dump_config(config)) == config


def test_a_missing_file_lists_the_presets():
    with pytest.raises(InputError, match=r"no config file nothing\.yml.*demo\.yml"):
        load_config(["nothing.yml"])


@pytest.mark.parametrize("corpus", ["data.train.0", "data.eval"])
def test_a_flag_that_spoils_a_preset_s_corpus_is_named_with_how_to_replace_it(corpus):
    with pytest.raises(InputError, match=rf"^--set {corpus}\.source=a\.en: ") as caught:
        load_config(["transformer_big.yml"], [f"{corpus}.source=a.en"])
    advised = str(caught.value).split("'")[-2]
    data = load_config(["transformer_big.yml"], [advised]).data
    assert (data.eval if "eval" in corpus else data.train[0]).source.name == "a.en"
