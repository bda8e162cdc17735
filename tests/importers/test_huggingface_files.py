"""Importing and exporting, which need no framework."""

import json
import shutil
import sys

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.pretrained import FOLDER, MODELS, answers, change_json, change_weights, copied, imported
from tests.support import FIXTURES, Cli
from tfmp.checkpoints.trained import open_trained
from tfmp.kernels.sinusoids import position_table

cli = Cli("tensorflow")
FC1 = "model.encoder.layers.0.fc1.weight"


def refusal(folder, tmp_path):
    message = cli.refused("import_hf", "--model", folder, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    return message


def export(run, folder):
    cli.ok("export", "--model_dir", run, "--format", "huggingface", "--output_dir", folder)
    return folder


def same_arrays(ours, theirs):
    return ours.keys() == theirs.keys() and all(ours[name].tobytes() == theirs[name].tobytes() for name in ours)


@pytest.mark.parametrize("name", MODELS)
def test_text_gets_the_ids_that_transformers_gives_it(name, tmp_path):
    tokenizers = open_trained(imported(name, tmp_path / "run")).tokenizers.between(("en", "de"))
    for answer in answers(name):
        assert tokenizers.finish_source(tokenizers.source.encode([answer["source"]])[0]) == answer["source_ids"]
        assert tokenizers.finish_target(tokenizers.target.encode([answer["target"]])[0]) == answer["target_ids"]
        assert tokenizers.target.decode(answer["greedy_ids"]) == answer["greedy"]


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_come_back_bit_for_bit_and_the_export_imports_as_the_same_model(name, tmp_path):
    first = open_trained(imported(name, tmp_path / "run", "--source_prefix", "one: "))
    original = load_file(FOLDER / name / "model.safetensors")
    back = load_file(export(tmp_path / "run", tmp_path / "out") / "model.safetensors")
    assert same_arrays({key: back[key] for key in original}, original)
    assert all(np.array_equal(back[key], original["shared.weight"]) for key in back.keys() - original.keys())
    second = open_trained(imported(tmp_path / "out", tmp_path / "again"))
    assert same_arrays(first.weights, second.weights)
    assert (first.config.model, first.config.decoding) == (second.config.model, second.config.decoding)
    assert second.config.decoding.source_prefix == "one: "
    assert first.tokenizers.target.table == second.tokenizers.target.table


def test_marian_s_start_token_is_its_padding_and_is_never_written(tmp_path):
    target = open_trained(imported("marian", tmp_path / "run")).tokenizers.target
    assert [target.start_id] == target.banned_ids == [target.tokens.index("<pad>")]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_of_16_bit_weights_with_the_copies_and_positions_that_opus_mt_stores(dtype, tmp_path):
    folder = copied("marian", tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.decoder.embed_tokens.weight"] = weights.pop("model.shared.weight")
    weights["model.encoder.embed_positions.weight"] = position_table(512, 32, "marian")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name].astype(dtype) for name in weights if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    ours = open_trained(imported(folder, tmp_path / "run")).weights
    assert np.array_equal(ours["encoder.0.ffn.inner.kernel"], weights[FC1].astype(dtype).astype(np.float32).T)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w: w.pop(FC1), f"lacks {FC1}"),
        (lambda w: w.update({"model.adapter.weight": w[FC1]}), "model.adapter.weight left over"),
        (lambda w: w.update({FC1: w[FC1][:3]}), f"{FC1} in the shape (3, 32)"),
        (lambda w: w.update({FC1: w[FC1] * np.nan}), f"{FC1} that are not finite"),
        (lambda w: w.update({FC1: w[FC1].astype(np.int8)}), f"{FC1} as int8"),
        (lambda w: w.update({"lm_head.weight": w["model.shared.weight"] + 1}), "other values in lm_head.weight"),
        (lambda w: w.update({"model.encoder.embed_positions.weight": w[FC1]}), "embed_positions.weight left over"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused_by_name(change, named, tmp_path):
    change_weights(folder := copied("marian", tmp_path), change)
    assert named in refusal(folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("marian", {"model_type": "pegasus"}, "of the type 'pegasus'"),
        ("marian", {"model_type": "bart"}, "is MarianTokenizer"),
        ("nllb", {"pad_token_id": 0}, "`pad_token_id`"),
        ("marian", {"decoder_ffn_dim": 64}, "`decoder_ffn_dim`"),
        ("marian", {"activation_function": "mish"}, "`activation_function` is 'mish'"),
        ("marian", {"d_model": "wide"}, "`d_model`"),
        ("marian", {"encoder_layers": 0}, "encoder_layers"),
        ("marian", {"vocab_size": 5}, "the model has 5 tokens"),
        ("t5", {"auto_map": {"AutoModel": "mine.Model"}}, "its own code"),
        ("t5", {"feed_forward_proj": "gated-tanh"}, "`feed_forward_proj`"),
        ("t5", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused_by_name(name, changes, named, tmp_path):
    change_json((folder := copied(name, tmp_path)) / "config.json", **changes)
    assert named in refusal(folder, tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_any_file_that_is_cut_short_is_refused_by_name(name, tmp_path):
    folder = copied(name, tmp_path)
    unread = ("vocab.json", "merges.txt") if name == "bart" else ()
    for path in sorted(path for path in folder.iterdir() if path.name not in unread):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2 - 1])
        assert path.name in refusal(folder, tmp_path)
        path.write_bytes(whole)


def test_a_pickle_needs_the_extra_and_a_pointer_needs_git_lfs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    folder = copied("marian", tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert ".[pickle]" in refusal(folder, tmp_path)
    (folder / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder, tmp_path)


def test_from_the_hub_only_what_is_needed_is_fetched(tmp_path, monkeypatch):
    remote, cache = copied("t5", tmp_path), tmp_path / "cache"
    cache.mkdir()
    for name in ("pytorch_model.bin", "tf_model.h5", "modeling.py"):
        (remote / name).touch()

    def download(name, revision, allow_patterns):
        if (name, revision) != ("some/t5", "v2"):
            raise OSError("404 Not Found")
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert "404 Not Found" in refusal("some/other", tmp_path)
    assert "is no folder" in refusal("./nowhere", tmp_path)
    cli.ok("import_hf", "--model", "some/t5", "--revision", "v2", "--output_dir", tmp_path / "run")
    assert {path.name for path in cache.iterdir()} == {path.name for path in (FOLDER / "t5").iterdir()}
    assert "not an empty folder" in cli.refused("import_hf", "--model", remote, "--output_dir", tmp_path / "run")


def test_settings_of_generation_that_are_not_carried_over_are_told(tmp_path):
    folder = copied("t5", tmp_path)
    change_json(folder / "config.json", task_specific_params={"translation_en_to_de": {"prefix": "to German: "}})
    change_json(folder / "generation_config.json", repetition_penalty=1.2, num_beams=6)
    log = cli.ok("import_hf", "--model", folder, "--output_dir", tmp_path / "run").err
    assert "`repetition_penalty: 1.2`" in log and "'to German: '" in log
    assert open_trained(tmp_path / "run").config.decoding.beam_size == 6


def test_a_model_that_transformers_cannot_express_is_refused_by_its_settings(tmp_path):
    arguments = (
        "--model_dir",
        FIXTURES / "format_1" / "run",
        "--format",
        "huggingface",
        "--output_dir",
        tmp_path / "out",
    )
    message = cli.refused("export", *arguments)
    assert "`model.norm: pre`" in message and "`model.positions: concatenated`" in message
    assert not (tmp_path / "out").exists()


def test_with_a_vocabulary_and_a_table_for_each_side_every_source_token_keeps_its_id(tmp_path):
    folder = copied("marian", tmp_path)
    ids = json.loads((folder / "vocab.json").read_text())
    start = ids["\u2581runs"]
    (folder / "target_vocab.json").write_text(
        json.dumps({token: ids[token] for token in ids if ids[token] < start} | {"<pad>": start})
    )
    change_json(folder / "tokenizer_config.json", separate_vocabs=True, added_tokens_decoder={})
    change_json(
        folder / "config.json",
        share_encoder_decoder_embeddings=False,
        decoder_vocab_size=start + 1,
        decoder_start_token_id=start,
    )
    change_json(folder / "generation_config.json", bad_words_ids=[[start]])

    def separate(weights):
        weights["model.encoder.embed_tokens.weight"] = table = weights.pop("model.shared.weight")
        weights["model.decoder.embed_tokens.weight"] = table[: start + 1]
        weights["final_logits_bias"] = weights["final_logits_bias"][:, : start + 1]

    change_weights(folder, separate)
    trained = open_trained(imported(folder, tmp_path / "run"))
    assert (trained.config.model.tie_embeddings, trained.tokenizers.source.encode(["runs"])) == ("target", [[start]])
    assert same_arrays(
        load_file(export(tmp_path / "run", tmp_path / "out") / "model.safetensors"),
        load_file(folder / "model.safetensors"),
    )


@pytest.mark.parametrize("positions", [64, 1024])
def test_marian_keeps_its_number_of_positions(positions, tmp_path):
    change_json((folder := copied("marian", tmp_path)) / "config.json", max_position_embeddings=positions)
    back = export(imported(folder, tmp_path / "run"), tmp_path / "out")
    assert json.loads((back / "config.json").read_text())["max_position_embeddings"] == positions
