import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import events
from tests.tfds_fixture import TRAIN, VALIDATION, make_tfds_fixture
from tfmp.config import Corpus, DataConfig
from tfmp.data.readers import tfds
from tfmp.errors import InputError

pytestmark = pytest.mark.engine

SMALL = (
    "data.vocab_size=300 data.max_length=32 model.encoder_layers=1 model.decoder_layers=1 model.hidden_size=32 "
    "model.ffn_size=64 model.heads=2 optimizer.learning_rate=1e-2 optimizer.warmup_steps=2 train.batch_tokens=256 "
    "train.effective_batch_tokens=512 train.max_steps=8 train.log_every=4 decoding.beam_size=1"
)


@pytest.fixture(autouse=True)
def downloading_nothing(monkeypatch):
    """A fixture that TFDS does not find would otherwise be fetched for real."""
    monkeypatch.setattr("tfmp.data.identity.download_tfds", lambda corpus, _: pytest.fail(f"{corpus} is not stored"))


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """Arguments for the shipped preset, shrunk and pointed at the fixture."""
    folder = tmp_path_factory.mktemp("tfds")
    make_tfds_fixture(folder)

    def arguments(*overrides):
        settings = [*SMALL.split(), f"data.tfds_dir={folder}", *overrides]
        return ["--config", "transformer_big.yml", *(part for entry in settings for part in ("--set", entry))]

    return arguments


def shown(cli, arguments):
    lines = cli.ok("prepare", *arguments, "--show", 1000).out.splitlines()
    return [(pair["source"], pair["target"]) for pair in map(json.loads, lines)]


def split(name):
    return f"data.train=[{{tfds: wmt14_translate/de-en, split: '{name}'}}]"


@pytest.mark.slow
def test_the_preset_trains_on_two_replicas_and_evaluates(cli, big, tmp_path):
    """In a process of its own, where reading must leave TensorFlow's devices open to change."""
    flags = ("--model_dir", tmp_path, "--with_eval", "--device", "cpu", "--num_gpus", 2)
    as_users_have_it = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    process = cli.start("train", *big(), *flags, env=as_users_have_it)
    _, log = process.communicate()
    assert process.returncode == 0, log
    assert f"{len(TRAIN)} of {len(TRAIN)} pairs kept" in log
    first, last = events(tmp_path, "train")
    assert last["loss"] < first["loss"]
    assert [event["pairs"] for event in events(tmp_path, "eval")] == [len(VALIDATION)]


def test_every_pair_is_read_once_in_the_direction_asked(cli, big):
    assert sorted(shown(cli, big())) == sorted(TRAIN)
    reversed_pairs = shown(cli, big("data.source_language=de", "data.target_language=en"))
    assert sorted(reversed_pairs) == sorted((german, english) for english, german in TRAIN)


def test_splits_can_be_sliced_and_joined(cli, big):
    whole = shown(cli, big())
    assert shown(cli, big(split("train[100:300]"))) == whole[100:300]
    assert sorted(shown(cli, big(split("train[:5]+validation")))) == sorted(whole[:5] + VALIDATION)


def test_of_two_jobs_that_want_a_set_one_fetches_it_and_the_other_waits(tmp_path, monkeypatch):
    fetches = []

    def fetch(download_config):
        fetches.append("begun")
        time.sleep(0.3)
        fetches.append("done")

    builder = SimpleNamespace(is_prepared=lambda: "done" in fetches, download_and_prepare=fetch, data_dir=tmp_path)
    monkeypatch.setattr(tfds, "_builder", lambda *_: builder)
    tfds._tfds()
    job = (Corpus(tfds="wmt14_translate/de-en"), DataConfig(tfds_dir=tmp_path))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: tfds.download_tfds(*job), range(2)))
    assert fetches == ["begun", "done"]


def test_a_set_stored_as_array_record_is_read(cli, big, tmp_path):
    make_tfds_fixture(tmp_path, "array_record")
    assert sorted(shown(cli, big(f"data.tfds_dir={tmp_path}"))) == sorted(TRAIN)


def test_a_set_whose_examples_vary_in_their_languages_is_read(cli, big, tmp_path):
    datasets = tfds._tfds()
    examples = [{"en": "one", "de": "eins", "fr": "un"}, {"en": "two", "fr": "deux"}]
    datasets.dataset_builders.store_as_tfds_dataset(
        name="ted_multi_translate",
        version="1.1.0",
        features=datasets.features.FeaturesDict(
            {"translations": datasets.features.TranslationVariableLanguages(["en", "de", "fr"])}
        ),
        split_datasets={"train": [(number, {"translations": each}) for number, each in enumerate(examples)]},
        data_dir=str(tmp_path),
        download_config=datasets.download.DownloadConfig(try_download_gcs=False),
    )
    arguments = big(f"data.tfds_dir={tmp_path}", "data.train=[{tfds: ted_multi_translate}]")
    assert sorted(shown(cli, arguments)) == [("", ""), ("one", "eins")]


def test_a_download_keeps_off_stdout_and_its_manual_instructions_are_whole(tmp_path, monkeypatch, capsys):
    def fetch(download_config):
        print("Downloading and preparing")
        raise AssertionError(
            "Manual directory /x does not exist. Additional instructions:\n" + "Get the file. " * 40 + "END"
        )

    builder = SimpleNamespace(is_prepared=lambda: False, download_and_prepare=fetch, data_dir=tmp_path)
    monkeypatch.setattr(tfds, "_builder", lambda *_: builder)
    with pytest.raises(InputError, match=r"Get the file\. END"):
        tfds.download_tfds(Corpus(tfds="wmt14_translate/cs-en"), DataConfig(tfds_dir=tmp_path))
    assert capsys.readouterr().out == ""


def test_a_wrong_split_is_refused_with_the_right_ones(cli, big, tmp_path):
    message = cli.refused("train", *big(split("dev")), "--model_dir", tmp_path, "--device", "cpu")
    assert "wmt14_translate/de-en (dev)" in message
    assert "validation" in message


def test_a_wrong_language_is_refused_with_the_right_ones(cli, big, tmp_path):
    message = cli.refused("train", *big("data.target_language=fr"), "--model_dir", tmp_path, "--device", "cpu")
    assert "has the languages de, en, not en and fr" in message
    assert "`data.target_language`" in message
