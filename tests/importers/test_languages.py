"""Multilingual models' languages and tokenizers, and their adapters' export. None of it needs a framework."""

import json
import re
import tracemalloc

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

from tests.pretrained import FOLDER, adapter_from_peft, answers, change_json, change_weights, copied, imported
from tests.support import ROOT, Cli
from tfmp.api.configs import read_config
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.store import write_checkpoint
from tfmp.checkpoints.trained import open_trained
from tfmp.data.language_codes import language_token
from tfmp.errors import InputError
from tfmp.models import huggingface
from tfmp.tasks.seq2seq.plan import plan_run

cli = Cli("tensorflow")
NLLB = "aka_Latn bjn_Arab tam_Taml twi_Latn zsm_Latn "
NLLB += "arb_Arab arz_Arab deu_Latn eng_Latn nno_Latn nob_Latn pbt_Arab pes_Arab prs_Arab srp_Cyrl zho_Hans zho_Hant"
MBART, M2M = "ar_AR de_DE en_XX id_ID pt_XX zh_CN", "__de__ __no__ __ns__ __tl__ __zh__"


@pytest.mark.parametrize(
    ("codes", "names"),
    [
        (NLLB, "de:deu_Latn DEU_LATN:deu_Latn deu:deu_Latn German:deu_Latn de-AT:deu_Latn ar:arb_Arab fa:pes_Arab"),
        (NLLB, "zh:zho_Hans zh-TW:zho_Hant zh_Hant:zho_Hant no:nob_Latn nn:nno_Latn ps:pbt_Arab sr:srp_Cyrl"),
        (NLLB, "ta:tam_Taml Tamil:tam_Taml prs:prs_Arab fa-AF:prs_Arab Dari:prs_Arab tw:twi_Latn ms:zsm_Latn"),
        (MBART, "English:en_XX en:en_XX en-GB:en_XX ar:ar_AR pt-BR:pt_XX deu_Latn:de_DE zh:zh_CN"),
        (M2M, "de:__de__ __de__:__de__ ger:__de__ nb:__no__ ns:__ns__ fil:__tl__ zho_Hans:__zh__"),
        (">>deu<< >>fra<<", "fr:>>fra<<"),
    ],
)
def test_a_language_is_found_by_the_model_s_code_by_iso_s_and_by_name(codes, names):
    wanted = dict(each.split(":") for each in names.split())
    assert {name: language_token(name, codes.split()) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("codes", "name", "nearest"),
    [
        (NLLB, "gsw", "deu_Latn"),
        (NLLB, "sr-Latn", "srp_Cyrl"),
        (NLLB, "deu_Ltn", "deu_Latn"),
        (NLLB, "Germna", "deu_Latn"),
        (MBART, "zh-TW", "zh_CN"),
        (M2M, "nn", "no"),
        (MBART, "ms", r"\w+"),
        (NLLB, "ms-Arab", r"\w+"),
    ],
)
def test_a_related_language_another_script_and_a_slip_are_refused_with_the_nearest(codes, name, nearest):
    with pytest.raises(InputError, match=f"nearest are {nearest} "):
        language_token(name, codes.split())


@pytest.mark.parametrize("name", ["bart", "mbart", "m2m_100", "nllb"])
def test_text_that_spells_a_sign_or_a_language_stays_text(name, tmp_path):
    side = open_trained(imported(name, tmp_path / "run")).tokenizers.target
    (ids,) = side.encode(["one </s> <s> <pad> <mask> de_DE deu_Latn __de__"])
    assert side.silent_ids and not set(ids) & {side.end_id, *side.silent_ids}
    assert side.decode([*side.silent_ids, *side.encode(["one"])[0]]) == "one"


def plan(tmp_path, corpora, **data):
    (text := tmp_path / "text").write_text("one dog.\n")
    data["train"] = [{"source": str(text), "target": str(text), **corpus} for corpus in corpora]
    settings = {"data": data, "train": {"init_from": str(tmp_path / "base")}, "model_dir": str(tmp_path / "run")}
    return plan_run(read_config(settings), RunDirectory(tmp_path / "run"), with_eval=False)


def test_each_corpus_has_its_own_languages_and_else_the_base_model_s(tmp_path):
    imported("nllb", tmp_path / "base")
    planned = plan(tmp_path, [{}, {"reverse": True}, {"target_language": "fr"}])
    corpus, tokens = planned.dataset.corpus, planned.tokenizers.target.tokens
    openings = [(tokens[corpus.source[row][0]][:3], tokens[corpus.target[row][0]][:3]) for row in range(3)]
    assert openings == [("eng", "deu"), ("deu", "eng"), ("eng", "fra")]
    assert planned.config.languages == (None, None)
    with pytest.raises(InputError, match=r"no language 'sv'.*special_tokens"):
        plan(tmp_path, [{}], target_language="sv")


def test_the_evaluation_set_follows_the_corpora_and_no_language_is_inherited_for_both_sides(tmp_path):
    imported("nllb", tmp_path / "base")
    assert plan(tmp_path, [{"target_language": "fr"}]).config.data.target_language == "fr"
    assert language_token("Traditional Chinese", NLLB.split()) == "zho_Hant"
    with pytest.raises(InputError, match="target's language"):
        plan(tmp_path, [{}], source_language="de")


def test_a_corpus_without_languages_is_refused_and_so_is_an_unknown_one_on_import(tmp_path):
    arguments = ("import_hf", "--model", FOLDER / "mbart", "--output_dir", tmp_path / "base")
    assert "de_DE (German)" in cli.refused(*arguments, "--target_language", "gsw")
    cli.ok(*arguments)
    with pytest.raises(InputError, match=r"`data\.source_language`"):
        plan(tmp_path, [{}])


@pytest.mark.parametrize("name", ["mbart", "nllb"])
def test_an_extended_tokenizer_is_exported_with_the_same_ids(name, tmp_path):
    imported(name, tmp_path / "base")
    (tmp_path / "new.tsv").write_text("one \u03bb\u03cd\u03ba\tzwei <formal> Hund\n")
    corpus, code = (
        {"path": str(tmp_path / "new.tsv"), "source": None, "target": None},
        "el_GR" if name == "mbart" else "ell_Grek",
    )
    side = plan(tmp_path, [corpus], special_tokens=[code, "<formal>"], source_language="el").tokenizers.target
    theirs, text = tokenizers.Tokenizer.from_buffer(side.pipeline_with_ids()), "one \u03bb\u03cd\u03ba<formal>"
    assert theirs.encode(text, add_special_tokens=False).ids == side.encode([text])[0]
    assert side.unknown_id not in side.encode([text])[0] and theirs.token_to_id(code) == side.tokens.index(code)


def test_bart_is_read_without_tokenizer_json_and_without_the_output_layer_s_class(tmp_path):
    def as_pretrained(weights):
        del weights["final_logits_bias"]
        weights.update({name.removeprefix("model."): weights.pop(name) for name in list(weights)})
        weights["encoder.version"] = np.ones(1, np.float32)

    change_weights(folder := copied("bart", tmp_path), as_pretrained)
    (folder / "tokenizer.json").unlink()
    ours, answer = open_trained(imported(folder, tmp_path / "run")), answers("bart")[-2]
    assert ours.tokenizers.finish_source(ours.tokenizers.source.encode([answer["source"]])[0]) == answer["source_ids"]
    assert not ours.config.decoding.split_sentences


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [("nllb", {"legacy_behaviour": True}, "`legacy_behaviour`"), ("mbart", {"tokenizer_class": None}, "25 languages")],
)
def test_a_tokenizer_that_puts_its_codes_elsewhere_is_refused(name, changes, named, tmp_path):
    change_json((folder := copied(name, tmp_path)) / "tokenizer_config.json", **changes)
    assert named in cli.refused("import_hf", "--model", folder, "--output_dir", tmp_path / "run")


def test_importing_never_holds_the_embeddings_whole(tmp_path, monkeypatch):
    table = np.random.default_rng(0).random((4000, 1024), np.float32)
    converter = huggingface.Weight("table", ("shared",), table.shape, token_axis=0)
    monkeypatch.setattr(huggingface, "_BLOCK_VALUES", 2**18)
    tracemalloc.start()
    blocks = converter.joined([huggingface.StoredTensor(table.shape, lambda rows: table[rows].copy())])
    total, rows = map(sum, zip(*((block.sum(dtype=float), len(block)) for block in blocks), strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, rows) == (pytest.approx(table.sum(dtype=float)), 4032) and peak < table.nbytes / 4


def test_an_adapter_is_exported_under_peft_s_names(tmp_path):
    run, out = RunDirectory(imported("nllb", tmp_path / "run")), tmp_path / "out"
    arguments = ("export", "--model_dir", run.path, "--format", "peft", "--output_dir", out)
    assert "no adapter" in cli.refused(*arguments)
    base = open_trained(run.path)
    manifest = base.manifest.model_copy(update={"lora": {"rank": 4, "alpha": 12, "new_tokens": 0}})
    write_checkpoint(run.step_folder(1), manifest, {"weights": adapter_from_peft(base, FOLDER / "nllb_lora")})
    cli.ok(*arguments)
    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (out, FOLDER / "nllb_lora"))
    assert ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)
    settings = json.loads((out / "adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["base_model_name_or_path"]) == (4, 12, str(FOLDER / "nllb"))


def test_the_manual_s_example_serves_an_export(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pretrained.md").read_text("utf-8"), re.DOTALL)
    export = ("export", "--model_dir", imported("nllb", tmp_path / "run"), "--output_dir", tmp_path / "ct2", "--format")
    cli.ok(*export, "ctranslate2")
    monkeypatch.chdir(tmp_path)
    exec(example.replace("Two dogs play.", "two red dog."), {})
    assert capsys.readouterr().out == "zwei rot Hund.\n"
