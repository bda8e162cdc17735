"""Ensembles, sampling, target prefixes and comparisons, with a real model."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest

import tfmp
from tests.pretrained import change_weights, copied, imported
from tests.support import ROOT, TINY
from tfmp.checkpoints.trained import open_trained
from tfmp.data.demo import demo_pairs
from tfmp.engines import Runtime
from tfmp.errors import InputError
from tfmp.generate.loaded import LoadedModel

pytestmark = pytest.mark.engine
SOURCES = ["three.", "runs tree.", "five big big.", "cat tree two one.", "", "one and two and three and four.", "dog"]


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return imported("t5", tmp_path_factory.mktemp("decoding") / "run")


@pytest.fixture(scope="module")
def worse_run(tmp_path_factory):
    def blur(weights):
        weights["shared.weight"] += np.random.default_rng(0).standard_normal(weights["shared.weight"].shape, "f")

    folder = tmp_path_factory.mktemp("worse")
    change_weights(theirs := copied("t5", folder), blur)
    return imported(theirs, folder / "run")


@pytest.fixture(scope="module")
def translator(run):
    return tfmp.Translator(run, device="cpu")


@pytest.mark.slow
def test_an_ensemble_of_one_model_twice_is_that_model(run, translator):
    twice = tfmp.Translator([run, run], device="cpu")
    for ours, theirs in zip(twice.search(SOURCES), translator.search(SOURCES), strict=True):
        assert [each.text for each in ours] == [each.text for each in theirs]
        assert [each.score for each in ours] == pytest.approx([each.score for each in theirs], abs=1e-5)


@pytest.mark.slow("jax")
def test_an_ensemble_averages_probabilities_and_needs_one_tokenizer(cli, run, worse_run, translator, tmp_path):
    blank = write(tmp_path / "blank", ["", "x"])  # whose only token is the end
    files = ("--source", write(tmp_path / "in", SOURCES[:2]), "--target", blank, "--device", "cpu")
    first, second, both = (
        float(cli.ok("score", "--model_dir", *runs, *files).out.split()[0])
        for runs in ([run], [worse_run], [run, worse_run])
    )
    assert abs(first - second) > 0.5 and both == pytest.approx(np.logaddexp(first, second) - np.log(2), abs=1e-4)
    other = imported("marian", tmp_path / "other")
    assert f"must share one tokenizer, and {other}" in cli.refused("score", "--model_dir", run, other, *files)


@pytest.mark.slow("jax")
def test_top_1_sampling_is_greedy_search(translator):
    assert translator.translate(SOURCES, sampling_topk=1, seed=5) == translator.translate(SOURCES, beam_size=1)


@pytest.mark.slow("jax")
def test_a_draw_depends_on_the_seed_and_the_line_s_place_alone(translator):
    lines, options = SOURCES[3:4] * 9, {"sampling_temperature": 3.0}
    drawn = translator.translate(lines, **options)
    assert len(set(drawn)) > 6
    assert translator.translate(lines, batch_size=2, **options) == drawn
    assert translator.translate(["", "dog " * 9, *lines[2:6]], **options)[2:] == drawn[2:6]
    assert translator.translate(lines, seed=2, **options) != drawn
    several = translator.search(lines[:2], n_best=4, **options)
    assert [found[0].text for found in several] == drawn[:2] and len({each.text for each in several[0]}) > 2
    with pytest.raises(InputError, match="Leave out --beam_size"):
        translator.translate(lines, beam_size=4, **options)


def test_a_target_prefix_is_obeyed(cli, run, translator, tmp_path):
    prefixes = ["", "Hund", "fünf", "und " * 29 + "und", "Haus", "", ""]
    free, forced = translator.translate(SOURCES), translator.translate(SOURCES, target_prefix=prefixes)
    assert all(map(str.startswith, forced, prefixes))
    assert (forced[0], forced[2]) == (free[0], free[2]) and forced[1] != free[1]
    arguments = ("translate", "--model_dir", run, "--device", "cpu", "--input", write(tmp_path / "in", SOURCES))
    assert cli.ok(*arguments, "--target_prefix", write(tmp_path / "p", prefixes)).out.splitlines() == forced
    assert "ends after line 2" in cli.refused(*arguments, "--target_prefix", write(tmp_path / "p", prefixes[:2]))
    assert "goes on after line 7" in cli.refused(*arguments, "--target_prefix", write(tmp_path / "p", prefixes * 2))


@pytest.mark.slow
def test_evaluate_saves_its_translations_and_tells_a_real_difference_from_none(
    cli, run, worse_run, translator, tmp_path
):
    words = ["one", "red", "dog", "cat", "big", "tree"]
    sources = [" ".join(np.random.default_rng(seed).choice(words, 4)) + "." for seed in range(40)]
    files = (
        "--source",
        write(tmp_path / "en", sources),
        "--target",
        write(tmp_path / "de", translator.translate(sources)),
    )
    arguments = ("evaluate", "--model_dir", run, *files, "--device", "cpu")
    results = json.loads(cli.ok(*arguments, "--compare_to", worse_run, "--output", tmp_path / "out", "--json").out)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "de").read_bytes()
    test = results["comparison"]["bleu"]
    assert test["p_value"] < 0.01 and test["difference"] == pytest.approx(100 - results["compared_to"]["bleu"])
    said = cli.ok(*arguments, "--compare_to", shutil.copytree(run, tmp_path / "copy")).out
    assert "+0.00 could be chance (p = 1.000)" in said and "40 of the 40 translations are the same" in said
    late = cli.refused(*arguments, "--compare_to", tmp_path)
    assert "not a run directory" in late and "Using" not in late
    assert "would overwrite it" in cli.refused(*arguments, "--output", tmp_path / "de")


@pytest.mark.slow
def test_the_manual_s_back_translation_recipe(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme, manual = ((ROOT / page).read_text(encoding="utf-8") for page in ("README.md", "docs/translation.md"))
    for text, name in re.findall(r"```yaml\n(# (\w+\.yml)\n.*?)```", readme + manual, re.DOTALL):
        (tmp_path / name).write_text(text)
    shutil.copy(TINY, "transformer_base.yml")  # a file comes before the preset of that name
    sources, targets = zip(*demo_pairs("validation"), strict=True)
    for name, lines in {"train.en": sources, "train.fr": targets, "mono.fr": targets[:9]}.items():
        write(tmp_path / name, lines)
    commands = manual.partition("## Back-translation")[2].split("```")[1].splitlines()[1:]
    logs = [cli.ok(*shlex.split(command)[1:]).err for command in commands]
    assert len(set((tmp_path / "mono.en").read_text(encoding="utf-8").splitlines())) == 9
    assert "of 209 pairs" in logs[2] and "sources begin with '<bt> '" in logs[2]


@pytest.mark.slow("jax")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_under_xla_as_on_a_gpu_slots_are_handed_on_in_one_shape(run, backend, translator, precision):
    loaded = LoadedModel([open_trained(run)], Runtime(backend, "cpu", 1, precision, False, True), configure=False)
    options = {"batch_size": 8} | ({"sampling_topk": 1, "sampling_topp": 0.9} if precision == "bf16" else {})
    lines = SOURCES[:4] * 40
    found = loaded.decoder.translate(loaded.weights, lines, loaded.search_settings(options))
    assert [hypotheses[0].text for hypotheses in found] == translator.translate(lines[:4]) * 40
    assert len(loaded.decoder.shapes) == 1


@pytest.mark.slow("jax")
def test_a_line_that_overflows_is_named_and_spoils_no_later_line_in_its_slot(run, engine):
    trained = open_trained(run)
    table = trained.weights["target_embedding.table"]
    trained.weights["output.table"] = table.copy()
    table[trained.tokenizers.target.encode(["Katze"])[0]] = np.inf
    config = trained.config.model_copy(
        update={"model": trained.config.model.model_copy(update={"tie_embeddings": "inputs"})}
    )
    loaded = LoadedModel([replace(trained, config=config)], engine.runtime, configure=False)
    lines, settings = (
        ["red dog.", "big tree.", "one red cat."],
        loaded.search_settings({"batch_size": 1, "beam_size": 1}),
    )
    with pytest.raises(InputError, match="line 3 is not finite"):  # which goes first, as the longest
        loaded.decoder.translate(loaded.weights, lines, settings)


@pytest.mark.slow("jax")
def test_the_form_of_the_search_for_a_gpu_finds_the_same(run, backend):
    """With two slots, so that they are handed on."""
    loaded = LoadedModel([open_trained(run)], Runtime(backend, xla=backend == "jax"), configure=False)
    settings = loaded.search_settings({"batch_size": 2, "beam_size": 3})
    usual = loaded.decoder.translate(loaded.weights, SOURCES, settings)
    loaded = LoadedModel([open_trained(run)], loaded.engine.runtime, configure=False)
    loaded.decoder.is_compiled_for_gpu = True
    gathered = loaded.decoder.translate(loaded.weights, SOURCES, settings)
    for ours, theirs in zip(gathered, usual, strict=True):
        assert [each.text for each in ours] == [each.text for each in theirs]
        assert [each.score for each in ours] == pytest.approx([each.score for each in theirs], abs=1e-4)


@pytest.mark.slow
def test_a_checkpoint_s_folder_is_compared_and_never_with_itself(cli, trained_run, tmp_path):
    sources, targets = zip(*demo_pairs("test")[:4], strict=True)
    first, *_, last = sorted((trained_run / "checkpoints").glob("step-*"))
    files = ("--source", write(tmp_path / "en", sources), "--target", write(tmp_path / "de", targets), "--json")
    one, other = (
        json.loads(cli.ok("evaluate", "--model_dir", trained_run, *files, "--beam_size", 1, *more).out)
        for more in (("--compare_to", first), ("--checkpoint", first, "--compare_to", trained_run))
    )
    assert one["compared_to"]["loss"] == other["loss"] != one["loss"] == other["compared_to"]["loss"]
    moved = shutil.copytree(last, tmp_path / "kept" / "last")
    assert "outside its run" in cli.refused("evaluate", "--model_dir", trained_run, *files, "--compare_to", moved)
