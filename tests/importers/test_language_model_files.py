"""A language model's settings, tokenizer and chat template, with no framework."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from tests.pretrained import FOLDER, LANGUAGE_MODELS, answers, change_json, change_weights, copied, imported
from tests.support import Cli
from tfmp.api.configs import read_config
from tfmp.checkpoints.trained import open_trained
from tfmp.data.language_codes import as_trained, language_name
from tfmp.errors import InputError
from tfmp.export.huggingface import converter_for
from tfmp.generate.reading import LineReader
from tfmp.generate.scorer import encode_pairs

cli = Cli("tensorflow")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {name: imported(name, tmp_path_factory.mktemp(name) / "run") for name in LANGUAGE_MODELS}


@pytest.fixture(scope="module")
def told(runs):
    return {name: open_trained(run).tokenizers.between((None, None)) for name, run in runs.items()}


def refusal(folder, *flags):
    message = cli.refused("import_hf", "--model", folder, "--output_dir", folder.parent / "run", *flags)
    assert not (folder.parent / "run").exists()
    return message


def prompt_of(run, languages=("en", "de")):
    chosen = open_trained(run).tokenizers.between(languages)
    return chosen.source.join(chosen.finish_source(chosen.source.encode(["Hi"])[0]))


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_the_ids_are_those_of_transformers_and_an_export_imports_as_the_same(runs, told, name, tmp_path):
    theirs = answers(name)
    encoded = encode_pairs(told[name], [(each["source"], each["target"]) for each in theirs])
    assert encoded == [(each["source_ids"], each["target_ids"]) for each in theirs]

    cli.ok("export", "--model_dir", runs[name], "--format", "huggingface", "--output_dir", out := tmp_path / "out")
    np.testing.assert_equal(*(load_file(folder / "model.safetensors") for folder in (out, FOLDER / name)))
    cli.ok("import_hf", "--model", out, "--output_dir", tmp_path / "again")
    first, again = open_trained(runs[name]), open_trained(tmp_path / "again")
    assert (again.config.model, again.config.data.prompt) == (
        first.config.model.model_copy(update=_sized(first)),
        first.config.data.prompt,
    )
    assert again.tokenizers.target.table == first.tokenizers.target.table


def _sized(trained):
    return {"head_size": trained.config.model.head_width}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@given(st.lists(st.sampled_from(["<|close|>", "<end>", "<bos>", "[/INST]", "</think>", "<unk>", " ", "dog", "\u03a9"])))
def test_text_that_spells_a_special_token_stays_text(told, name, words):
    text, chosen = f"a{''.join(words)}b", told[name]
    ((source, target), (plain, _)) = encode_pairs(chosen, [(text, text), ("a", "a")])
    special = chosen.target.silent_ids
    assert [index for index in source if index in special] == [index for index in plain if index in special]
    assert not special & set(target[:-1])
    assert chosen.source_text(source) == chosen.target.decode(target[:-1]) == text


def test_the_answer_ends_as_the_template_closes_it_and_the_other_end_tokens_count(told):
    llama, base = told["llama"].target, told["qwen2"].target
    assert (llama.tokens[llama.end_id], llama.chat.other_ends, llama.chat.line_ends) == ("<|close|>", ("<end>",), ())
    assert (base.tokens[base.end_id], [base.join([each]) for each in base.ids_of(base.chat.line_ends)]) == (
        "<end>",
        ["\n"],
    )


def test_languages_are_named_in_the_prompt_and_must_be_given(tmp_path):
    cli.ok("import_hf", "--model", FOLDER / "qwen2", "--output_dir", tmp_path / "base")
    assert prompt_of(tmp_path / "base", ("en", "pt-BR")) == "English: Hi\nPortuguese (Brazil):"
    assert prompt_of(tmp_path / "base", ("zho_Hant", "Swiss German")) == "Chinese (Traditional): Hi\nSwiss German:"
    with pytest.raises(InputError, match="--target_language"):
        prompt_of(tmp_path / "base", ("en", None))
    flags = ("--output_dir", tmp_path / "chat", "--prompt", r"{{{target_language}}} <end>\n{source}")
    assert "<end>, which stays text" in cli.ok("import_hf", "--model", FOLDER / "qwen3", *flags).err
    wanted = "<|open|>user\n{German} <end>\nHi<|close|>\n<|open|>assistant\n<think></think>\n"
    assert prompt_of(tmp_path / "chat", (None, "de")) == wanted


@pytest.mark.parametrize(
    ("name", "prompt", "part"),
    [
        ("llama", "Translate", "needs {source} exactly once"),
        ("llama", "{source} {target}", "has {target}"),
        ("llama", "{source.__class__}", "has {source.__class__}"),
        ("llama", "{source} {", "a brace on its own"),
        ("t5", "{source}", "Use --source_prefix"),
    ],
)
def test_a_prompt_that_cannot_work_is_refused(tmp_path, name, prompt, part):
    assert part in refusal(copied(name, tmp_path), "--prompt", prompt)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4}}, "`rope_type` is 'yarn'"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic"}}, "`rope_type` is 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("llama", {"attention_bias": True}, "`attention_bias`"),
        ("mistral", {"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ("qwen2", {"hidden_act": "mish"}, "`hidden_act`"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "`layer_types.1`"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "`final_logit_softcapping`"),
        ("gemma3", {"use_bidirectional_attention": True}, "`use_bidirectional_attention`"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, changes, named):
    change_json((folder := copied(name, tmp_path)) / "config.json", **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("template", "part"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('needs a system message') }}", "needs a system message"),
        ("{% for turn in messages %}{{ turn.content | upper }}{% endfor %}", "alters"),
        ("{% for", "fails"),
    ],
)
def test_a_template_runs_in_the_sandbox_and_must_keep_the_text(tmp_path, template, part):
    ((folder := copied("llama", tmp_path)) / "chat_template.jinja").write_text(template)
    assert part in refusal(folder)


def test_gemma_s_text_model_is_taken_from_one_with_vision_in_the_files_of_transformers_4(runs, tmp_path):
    folder = copied("gemma3", tmp_path)
    text = json.loads((folder / "config.json").read_text())
    del text["rope_parameters"], text["layer_types"]
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "sliding_window_pattern": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    change_json(folder / "tokenizer_config.json", chat_template=(folder / "chat_template.jinja").read_text())
    (folder / "chat_template.jinja").unlink()

    def with_vision(weights):
        weights.update({f"language_model.{name}": weights.pop(name) for name in list(weights)})
        weights["vision_tower.patches.weight"] = np.ones(3, np.float32)

    change_weights(folder, with_vision)
    assert "Leaving out vision_tower" in cli.ok("import_hf", "--model", folder, "--output_dir", tmp_path / "run").err
    ours, plain = open_trained(tmp_path / "run"), open_trained(runs["gemma3"])
    assert ours.config.model == plain.config.model.model_copy(update={"exported_as": "gemma3"})
    np.testing.assert_equal((ours.weights, ours.tokenizers.digest), (plain.weights, plain.tokenizers.digest))
    assert converter_for(ours).module_of("model.layers.0.mlp.up_proj.weight").startswith("model.language_model.layers")
    cli.ok("export", "--model_dir", tmp_path / "run", "--format", "huggingface", "--output_dir", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "gemma3_text"


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_s_first_spaces_stand_where_the_library_puts_them(tmp_path, legacy):
    folder = copied("mistral", tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [tokenizers.normalizers.Prepend("\u2581"), tokenizers.normalizers.Replace(" ", "\u2581")]
    theirs.normalizer, theirs.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None  # as Llama 2's file has them
    theirs.save(str(folder / "tokenizer.json"))
    theirs.normalizer = None  # and as `transformers` loads that
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("\u2581", "always" if legacy else "first", False)
    change_json(folder / "tokenizer_config.json", legacy=legacy)
    template = "one[INST]{{ messages[0].content }}[/INST]{{ messages[1].content ~ eos_token if messages[1] }}"
    (folder / "chat_template.jinja").write_text(template)
    run = imported(folder, tmp_path / "run", "--prompt", "{source}")
    cli.ok("export", "--model_dir", run, "--format", "huggingface", "--output_dir", out := tmp_path / "out")
    for each in (run, imported(out, tmp_path / "again")):
        ((source, target),) = encode_pairs(open_trained(each).tokenizers.between((None, None)), [("dog", "Hund")])
        for library in (theirs, tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))):
            assert source + target == library.encode("one[INST]dog[/INST]Hund<end>").ids


def test_a_base_model_with_a_template_is_taught_its_own_end_token_and_a_pad_without_a_row_is_left_out(tmp_path):
    folder = copied("qwen3", tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.add_special_tokens([f"[PAD{number}]" for number in range(50)])
    theirs.save(str(folder / "tokenizer.json"))
    change_json(folder / "tokenizer_config.json", pad_token="[PAD49]")
    change_json(folder / "generation_config.json", eos_token_id=theirs.token_to_id("<end>"))
    ours = open_trained(imported(folder, tmp_path / "run")).tokenizers.target
    assert (ours.tokens[ours.end_id], ours.chat.line_ends) == ("<end>", ("<|close|>",))
    assert "pad_token" not in ours.chat.signs


@pytest.mark.parametrize(
    ("given", "trained", "named"),
    [
        ("de-DE", {"en", "de"}, "German"),
        ("pt-BR", {"pt-PT"}, "Portuguese (Brazil)"),
        ("pt-BR", {"pt", "pt-BR"}, "Portuguese (Brazil)"),
        ("pt_br", {"pt", "pt-BR"}, "Portuguese (Brazil)"),
        ("zh-TW", {"zh"}, "Chinese (Taiwan)"),
        ("en_XX", {None}, "English"),
    ],
)
def test_a_language_is_named_as_in_training_where_that_covers_it(given, trained, named):
    assert language_name(as_trained(given, trained)) == named


def test_a_tuned_model_s_longest_source_leaves_room_for_the_prompt_and_the_target(runs, told):
    def longest(**data):
        data |= {"train": {"generated": "demo"}}
        config = read_config([{"train": {"init_from": runs["llama"]}, "data": data}])
        return LineReader([config], told["llama"]).trained_input

    prompt = len(told["llama"].finish_source([]))
    assert longest() == (512 - prompt) // 2
    assert longest(truncate=True, max_source_length=300, max_target_length=212) == 300 - prompt
    with pytest.raises(InputError, match="between 2 and"):
        longest(max_source_length=513)


def test_fine_tuning_inherits_the_prompt_and_takes_long_rows_and_no_smoothing(runs):
    config = read_config(["finetune.yml", {"train": {"init_from": runs["llama"]}}])
    assert config.data.prompt == open_trained(runs["llama"]).config.data.prompt
    assert (config.data.max_length, config.train.label_smoothing) == (512, 0)
    with pytest.raises(InputError, match="max_source_length"):
        read_config([{"train": {"init_from": runs["llama"]}, "data": {"truncate": True}}])


@pytest.mark.parametrize("kind", ["ctranslate2", "keras", "saved_model"])
def test_the_other_exports_are_refused(runs, tmp_path, kind):
    message = cli.refused("export", "--model_dir", runs["qwen3"], "--format", kind, "--output_dir", tmp_path / "out")
    assert "--format huggingface" in message
