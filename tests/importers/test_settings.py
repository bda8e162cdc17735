"""Configs without a checkpoint."""

from pathlib import Path

import pytest

from tfmp.config import load_config

pytestmark = [pytest.mark.framework, pytest.mark.usefixtures("originals")]
PLAIN = """\
model_dir: nothing_yet
data:
  train_features_file: train.en
  train_labels_file: train.de
  source_vocabulary: pieces.vocab
  target_vocabulary: pieces.vocab
"""


def importing(extra, model_type="TransformerBase"):
    Path("a.yml").write_text(PLAIN)
    Path("b.yml").write_text(extra or "train:\n")
    return ("import_opennmt", "--config", "a.yml", "b.yml", "--model_type", model_type, "--output_dir", "ours")


def imported(cli, extra="", model_type="TransformerBase"):
    return cli.ok(*importing(extra, model_type)), load_config(["ours/config.yml"])


def both_sides(tokenization):
    return f"data:\n  source_tokenization: {tokenization}\n  target_tokenization: {tokenization}\n"


def test_auto_config_defaults(cli, originals):
    outcome, config = imported(cli, model_type="TransformerBigSharedEmbeddings")
    model, train = config.model, config.train
    assert (model.hidden_size, model.ffn_size, model.heads, model.tie_embeddings) == (1024, 4096, 16, "all")
    assert (train.batch_tokens, train.effective_batch_tokens, train.max_steps) == (3072, 25_000, 500_000)
    assert (config.optimizer.beta2, config.optimizer.clip_norm, config.decoding.length_penalty) == (0.998, 0, 0)
    assert config.data.train[0].source == originals / "train.en"
    assert not config.data.source_end_token
    assert "no checkpoint" in outcome.err and "no weights" in outcome.out


@pytest.mark.parametrize("step", [1, 7999, 8000, 100_000])
def test_noam_decay_gives_the_same_rates(cli, step):
    _, config = imported(cli)
    noam = 2 * 512**-0.5 * min(step**-0.5, step * 8000**-1.5)
    assert config.optimizer.rate_at(step, config.train.max_steps) == pytest.approx(noam)


def test_a_type_with_its_own_defaults(cli):
    _, config = imported(cli, model_type="ScalingNmtEnDe")
    assert (config.model.norm, config.model.tie_embeddings, config.model.dropout) == ("post", "all", 0.3)
    assert (config.optimizer.learning_rate, config.train.batch_tokens) == (1e-3, "auto")
    assert config.data.source_end_token


def test_given_keys_win(cli):
    _, config = imported(
        cli,
        "data: {train_features_file: [train.en, test.en], train_labels_file: [train.de, test.de],\n"
        "  train_files_weights: [3, 1], eval_features_file: test.en, eval_labels_file: test.de}\n"
        "params: {dropout: 0.2, optimizer_params: {global_clipnorm: 5}, decay_type: null, learning_rate: 1e-4}\n"
        "train: {effective_batch_size: null, keep_checkpoint_max: 2, moving_average_decay: 0.99}\n"
        "eval: {steps: 50, early_stopping: {metric: bleu, min_improvement: 0.2, steps: 4}}\n",
    )
    optimizer, train = config.optimizer, config.train
    assert [corpus.weight for corpus in config.data.train] == [3, 1]
    assert config.data.eval.target.name == "test.de"
    assert config.model.attention_dropout == 0.2
    assert (optimizer.beta2, optimizer.clip_norm) == (0.999, 5)  # optimizer_params replaces the default whole
    assert (optimizer.decay, optimizer.learning_rate, optimizer.warmup_steps) == ("constant", 1e-4, 0)
    assert (train.effective_batch_tokens, train.keep_checkpoints, optimizer.ema_decay) == (None, 8, 0.99)
    assert (train.eval_every, train.eval_metric, train.early_stopping.patience) == (50, "bleu", 4)


def test_frozen_layers_sampling_and_lengths_are_carried_over(cli):
    layers = "encoder/layers/1, decoder/layers/0/attention/0, decoder/layers/2/ffn/layer/outer, decoder/output_layer"
    outcome, config = imported(
        cli,
        f"params: {{freeze_layers: [{layers}, encoder/layers/0/self_attention/layer/linear_keys],\n"
        "  sampling_topk: 5, sampling_temperature: 0.7, maximum_decoding_length: 40}\n"
        "data: {source_embedding: {trainable: false}}\n"
        "train: {maximum_features_length: 30, maximum_labels_length: 64}\n",
    )
    frozen = ("encoder.1", "decoder.0.cross_attention", "decoder.2.ffn.output", "output", "source_embedding")
    assert config.train.freeze == frozen and "linear_keys alone" in outcome.out
    search = config.decoding
    assert (search.sampling_topk, search.sampling_temperature, search.max_output_length) == (5, 0.7, 40)
    assert config.data.length_limits == (30, 64)


@pytest.mark.parametrize(("topk", "is_sampling"), [(1, False), (0, True)])
def test_a_topk_of_1_searches_and_0_draws_from_every_token(cli, topk, is_sampling):
    search = imported(cli, f"params: {{sampling_topk: {topk}}}")[1].decoding
    assert (search.is_sampling, search.sampling_topk) == (is_sampling, None)


def test_auto_config_can_be_off(cli):
    _, config = imported(cli, "auto_config: false\nparams: {optimizer: Adam, learning_rate: 0.001}\n")
    assert (config.train.label_smoothing, config.decoding.beam_size, config.optimizer.decay) == (0, 1, "constant")


@pytest.mark.parametrize(
    ("extra", "key", "reason"),
    [
        ("train: {length_bucket_width: 1}", "train.length_bucket_width", "packs"),
        ("train: {max_stepz: 1}", "train.max_stepz", "misspelt"),
        ("train: {batch_type: examples, batch_size: 64}", "train.batch_size", "counts tokens"),
        ("params: {optimizer: SGD}", "params.optimizer", "SGD"),
        ("params: {decay_type: RNMTPlusDecay}", "params.decay_type", "RNMTPlusDecay"),
        ("params: {optimizer_params: {clipnorm: 1}}", "params.optimizer_params.clipnorm", "clip_norm"),
        ("eval: {scorers: [bleu, rouge]}", "eval.scorers", "rouge"),
        ("eval: {early_stopping: {metric: wer, steps: 2}}", "eval.early_stopping.steps", "wer"),
    ],
)
def test_what_is_left_behind_is_listed_with_its_line(cli, extra, key, reason):
    left_behind = imported(cli, f"# a comment\n{extra}\n")[0].out.partition("Carried over, but:")[0]
    assert any(f"{key} (b.yml:2)" in line and reason in line for line in left_behind.splitlines())


@pytest.mark.parametrize(
    "tokenization",
    [
        "{type: SentencePieceTokenizer, params: {model: pieces.model}}",
        "{mode: none, sp_model_path: pieces.model, spacer_annotate: true, joiner_annotate: false}",
        """'{"mode": "none", "sp_model_path": "pieces.model"}'""",
        "tokenizer.yml",
    ],
)
def test_each_way_to_name_sentencepiece(cli, tokenization):
    Path("tokenizer.yml").write_text("type: OpenNMTTokenizer\nparams: {mode: none, sp_model_path: pieces.model}\n")
    outcome, config = imported(cli, both_sides(tokenization))
    assert config.data.sentencepiece_model.read_bytes() == Path("pieces.model").read_bytes()
    assert "tokenization" not in outcome.out


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (both_sides("{type: CharacterTokenizer}"), "CharacterTokenizer"),
        (both_sides("{mode: aggressive, bpe_model_path: codes}"), "aggressive"),
        (both_sides("{mode: none, sp_model_path: pieces.model, case_markup: true}"), "case_markup"),
        ("data: {source_tokenization: {mode: none, sp_model_path: pieces.model}}", "the other side"),
        ("data: {source_sequence_controls: {start: true}}", "start token"),
        ("data: {source_vocabulary: gone.txt}", "gone.txt"),
        ("data: {source_vocabulary: test.en}", "<s> and </s>"),
        ("data: {train_features_file: [train.en, test.en]}", "one target for each source"),
        ("params: {label_smoothing: 2}", "params.label_smoothing"),
        ("params: {decay_params: {warmup_steps: [1]}}", "params.decay_params.warmup_steps"),
        ("train: {batch_size: many}", "train.batch_size"),
        ("train: {batch_size: 16}", "train.batch_size"),
        ("train: 5", "`train`"),
    ],
)
def test_refusals_name_the_file_and_the_cause(cli, extra, named):
    message = cli.refused(*importing(extra))
    assert "b.yml:" in message and named in message
    assert not Path("ours").exists()


@pytest.mark.parametrize("model_type", ["TransformerBigRelative", "NMTSmallV1", "GPT2Small", "Transfomer"])
def test_other_model_types_are_refused_by_name(cli, model_type):
    assert f"{model_type} cannot be imported" in cli.refused(*importing("", model_type))


def test_a_folder_in_use_is_left_alone(cli):
    Path("ours").mkdir()
    Path("ours/notes").write_text("mine")
    assert "--output_dir" in cli.refused(*importing(""))
    assert Path("ours/notes").read_text() == "mine"


def test_train_names_the_importer(cli):
    message = cli.refused("train", "--config", "tied.yml")
    assert "tied.yml:3" in message and "tfmp import_opennmt --config tied.yml" in message
