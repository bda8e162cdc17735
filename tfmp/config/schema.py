"""Every config key outside `model`, with its type, default and meaning. `docs/config.md` is generated from them."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, SerializeAsAny, Tag

from tfmp.config.families import family_of
from tfmp.config.formats import format_of
from tfmp.config.keys import Count, CountOrZero, Few, Length, NotNegative, Positive, Section, Share, Size, Tokens
from tfmp.config.keys import key as _key
from tfmp.config.model import ModelConfig


def _in_its_family(value: Any) -> Any:
    return family_of(value).model_validate(value) if isinstance(value, dict) else value


def _allow_single(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


def _allow_one_name(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _allow_switch(value: Any) -> Any:
    switch: dict[str, Any] = {"true": {}, "false": None}
    return switch.get(str(value).lower(), value)


def _allow_position(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.removeprefix("-").isdecimal() else value


def with_line_breaks(value: Any) -> Any:
    return value.replace("\\n", "\n") if isinstance(value, str) else value


def _allow_capitals(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Precision = Literal["fp32", "tf32", "fp16", "bf16", "fp8"]
Backend = Literal["tensorflow", "jax"]
Device = Literal["auto", "gpu", "cpu"]
Format = Annotated[
    Literal["tsv", "csv", "json", "jsonl", "tmx", "xliff", "wmt_xml", "parquet", "xlsx"],
    BeforeValidator(_allow_capitals),
]
Column = Annotated[int | str | None, BeforeValidator(_allow_position)]

DEFAULT_UNPACK_RATIO = 200
ONE_CORPUS, SEVERAL_CORPORA = "<one>", "<several>"  # the arms of `data.eval`, which no message should name


def begins_with(name: str, prefix: str) -> bool:
    """A layer's number counts whole, so `encoder.1` does not begin `encoder.10`."""
    return name.startswith(prefix) and not (prefix[-1:].isdecimal() and name[len(prefix) :][:1].isdecimal())


class Corpus(Section):
    name: str | None = _key(None, "What the log and the report call this set. For `data.eval` only.")
    source: Path | None = _key(None, "A text or SGML file, or a glob of them, one sentence a line. Goes with `target`.")
    target: Path | None = _key(None, "The translations of `source`, line for line.")
    path: Path | None = _key(None, "A file with both sides, or a glob, a folder or an archive of such files.")
    format: Format | None = _key(None, "The format of `path`; if unset, its extension decides.")
    source_column: Column = _key(None, "The source in `path`: a position from 1, a name or a language code.")
    target_column: Column = _key(
        None, "The target in `path`. If neither column is set, the languages decide, or else the columns' order."
    )
    header: bool | None = _key(None, "Whether a table has a header. If unset, one that names the sides is found.")
    delimiter: str | None = _key(None, "A table's separator, one character or `tab`; found if unset.")
    skip_bad_rows: bool | None = _key(None, "Drop and count the rows of `path` that give no pair; else refuse.")
    tfds: str | None = _key(None, "A TFDS translation set, such as `wmt14_translate/de-en`.")
    generated: Literal["demo"] | None = _key(None, "A corpus that tfmp generates: numbers, dates and times.")
    split: str | None = _key(None, "The split of a `tfds` or `generated` corpus; `train` if unset.")
    encoding: str | None = _key(None, "The files' encoding, such as `cp1252`. UTF-8 and UTF-16 need none.")
    members: str | None = _key(None, "A pattern, such as `train.*`, that picks among the files of a folder or archive.")
    sheet: str | None = _key(None, "The sheet of a workbook to read. If unset, all visible sheets are read.")
    max_unpack_ratio: Positive | None = _key(
        None, f"How many times its own size a compressed file may unpack to. If unset, {DEFAULT_UNPACK_RATIO}."
    )
    source_language: str | None = _key(
        None, "The language of this corpus's sources, in place of `data.source_language`."
    )
    target_language: str | None = _key(
        None, "The language of this corpus's targets, in place of `data.target_language`."
    )
    reverse: bool | None = _key(None, "Swap the two sides after reading them, to train in the other direction.")
    source_prefix: str | None = _key(None, "Text that is put before every source, after any swap, such as `'<2de> '`.")
    weight: Positive | None = _key(None, "This corpus's share of the pairs trained on. Set it on all corpora or none.")

    @property
    def file_format(self) -> str | None:
        return self.format or (format_of(self.path.name) if self.path else None)

    def languages(self, data: "DataConfig") -> tuple[str | None, str | None]:
        """Of the sides as they are read, before any swap."""
        return self.source_language or data.source_language, self.target_language or data.target_language

    def direction(self, data: "DataConfig") -> tuple[str | None, str | None]:
        """The languages that the model reads and writes."""
        source, target = self.languages(data)
        return (target, source) if self.reverse else (source, target)

    def __str__(self) -> str:
        name = f"{self.tfds or f'generated {self.generated}'} ({self.split or 'train'})"
        if self.path or self.source:
            name = str(self.path or f"{self.source} and {self.target}")
        return f"{name} (reversed)" if self.reverse else name


Corpora = Annotated[
    Annotated[Corpus | None, Tag(ONE_CORPUS)] | Annotated[tuple[Corpus, ...], Tag(SEVERAL_CORPORA)],
    Discriminator(lambda value: SEVERAL_CORPORA if isinstance(value, list | tuple) else ONE_CORPUS),
]


class Filters(Section):
    duplicates: bool = _key(False, "Drop a pair that has come before, in any corpus with the same prefix.")
    copies: bool = _key(False, "Drop a pair whose target is the same text as its source.")
    length_ratio: Annotated[float, Field(ge=1)] | None = _key(
        None, "Drop a pair in which one side has more than this many times the tokens of the other."
    )
    eval_overlap: bool | None = _key(
        None, "Drop a pair if either side is a sentence of `data.eval`. If unset, true wherever that set is at hand."
    )
    markers: bool = _key(True, "Drop a pair with a stand-in for a missing translation, such as `__NULL__`.")


class DataConfig(Section):
    source_language: str | None = _key(
        None,
        "A language code, such as `en`. It picks the source in files that name their languages, and tells it to a "
        "multilingual model.",
    )
    target_language: str | None = _key(None, "The same for the target. It also picks BLEU's tokeniser.")
    train: Annotated[tuple[Corpus, ...], BeforeValidator(_allow_single)] = _key((), "A list of corpora.")
    eval: Corpora = _key(
        None,
        "The corpus for `--with_eval`, or a list of them, each with a `name`. The first picks the best checkpoint.",
    )
    tfds_dir: Path | None = _key(None, "Where TFDS keeps its data; TFDS's own default if unset.")
    vocab_size: Size = _key(32768, "Pieces in the SentencePiece model that is trained when none is given.")
    sentencepiece_type: Literal["bpe", "unigram"] = _key("bpe", "The kind of model to train.")
    normalization: Literal["none", "nfkc"] | None = _key(
        None, "If unset, `none`, which keeps text as it is. `nfkc` folds look-alike characters and runs of spaces."
    )
    byte_fallback: bool | None = _key(
        None, "If unset, true: a character that has no piece is spelt in bytes, and so is never lost."
    )
    special_tokens: tuple[str, ...] = _key(
        (),
        "A list of tags, such as `<2de>`, that each stay one piece. A code in the form of a multilingual base model's "
        "adds that language.",
    )
    sentencepiece_model: Path | None = _key(None, "A SentencePiece model for both sides.")
    source_sentencepiece_model: Path | None = _key(None, "A SentencePiece model for the source alone.")
    target_sentencepiece_model: Path | None = _key(None, "A SentencePiece model for the target alone.")
    source_vocabulary: Path | None = _key(
        None, "A file of the source's tokens, one on each line. Without a SentencePiece model, text is split on spaces."
    )
    target_vocabulary: Path | None = _key(None, "A file of the target's tokens, in the same form.")
    token_table: Path | None = _key(None, "The ids of an imported model's tokens, as `tfmp import_hf` writes them.")
    tokenizer_json: Path | None = _key(None, "What splits an imported model's text, in place of SentencePiece.")
    extend_vocabulary: bool = _key(
        False, "With `train.init_from`, add the characters and special tokens that the base model's tokenizer lacks."
    )
    mask_codes: bool = _key(
        True,
        "Show the model a stand-in for each tag, variable and address. If false, it sees those that its tokenizer can "
        "spell as they are, and a memory's formatting is left out.",
    )
    glossary: Path | None = _key(
        None, "A table of terms and their translations. The model learns to follow those that `--glossary` marks."
    )
    prompt: Annotated[str | None, BeforeValidator(with_line_breaks)] = _key(
        None,
        "What a [language model](language-models.md) reads, with `{source}` and, if you like, `{source_language}` and "
        "`{target_language}`. `\\n` is a line break. If unset, it is the base model's.",
    )
    source_end_token: bool = _key(True, "Whether the source ends with the end token.")
    max_length: Length = _key(
        128,
        "The most tokens in a source or a target, with its end token; for a language model, in the prompt and the "
        "target together. Pairs are packed into rows this long.",
    )
    max_source_length: Length | None = _key(None, "A lower limit for the source. If unset, it is `max_length`.")
    max_target_length: Length | None = _key(None, "A lower limit for the target. If unset, it is `max_length`.")
    truncate: bool = _key(False, "Cut a side that is too long to its limit, in place of dropping the pair.")
    filters: Filters = _key(Filters(), "")
    temperature: Positive | None = _key(
        None, "Weight each corpus by its number of pairs to the power 1 / this. At 1 that is its size; more evens them."
    )
    allow_change: bool = _key(False, "Let a run resume on changed data, from the start of the new data.")

    @property
    def eval_sets(self) -> tuple[Corpus, ...]:
        return (self.eval,) if isinstance(self.eval, Corpus) else self.eval or ()

    @property
    def length_limits(self) -> tuple[int, int]:
        return self.max_source_length or self.max_length, self.max_target_length or self.max_length


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = _key(
        "adamw", "`muon` updates the dense layers' matrices with Muon, and all other weights with AdamW."
    )
    learning_rate: Positive = _key(7e-4, "The learning rate at its peak, which comes at the end of warm-up.")
    muon_rate_factor: Positive = _key(2.5, "With `muon`, the matrices' steps are this many times as long as AdamW's.")
    warmup_steps: CountOrZero = _key(4000, "The rate rises in a straight line for this many steps.")
    decay: Literal["inverse_sqrt", "cosine", "constant"] = _key(
        "inverse_sqrt", "How the rate falls after warm-up. `cosine` reaches zero after `train.max_steps`."
    )
    beta1: Share = _key(0.9, "The decay of Adam's average of the gradient.")
    beta2: Share = _key(0.98, "The decay of Adam's average of the squared gradient.")
    epsilon: Positive = _key(1e-8, "Adam's epsilon, placed as in Keras.")
    weight_decay: NotNegative = _key(
        0.0, "Each step shrinks matrices and embeddings by this share times the learning rate."
    )
    clip_norm: NotNegative = _key(1.0, "The largest global gradient norm; 0 turns clipping off.")
    loss_scale: Literal["backoff", "logmax"] | Positive = _key(
        "backoff", "How fp16's loss scale adapts. A number fixes it. Other precisions need none."
    )
    ema_decay: Share = _key(0.0, "Keep a moving average of the weights, and evaluate with it; 0 is off.")

    def rate_at(self, step: int, max_steps: int) -> float:
        """Steps count from 1."""
        peak, warmup = self.learning_rate, self.warmup_steps
        if step < warmup:
            return peak * step / warmup
        if self.decay == "inverse_sqrt":
            return peak * math.sqrt(max(warmup, 1) / step)
        if self.decay == "cosine":
            return peak * (1 + math.cos(math.pi * min(1, (step - warmup) / (max_steps + 1 - warmup)))) / 2
        return peak


class EarlyStopping(Section):
    patience: CountOrZero = _key(0, "Stop after this many evaluations without improvement; 0 never stops.")
    min_improvement: NotNegative = _key(0.0, "A smaller gain in `train.eval_metric` uses up patience.")


class LoraConfig(Section):
    rank: Few = _key(16, "The inner width of each adapter.")
    alpha: Positive = _key(32.0, "An adapter's output is multiplied by this over `rank`.")
    dropout: Share = _key(0.0, "The dropout rate on each adapter's input.")
    targets: Annotated[tuple[str, ...], BeforeValidator(_allow_one_name)] = _key(
        (),
        "The blocks whose dense layers get adapters: `attention`, `feed_forward`, or the last part of a block's name, "
        "such as `cross_attention`. If unset, all do.",
    )
    new_tokens: CountOrZero | None = _key(
        None, "The embeddings of this many of the vocabulary's last tokens are trained too. If unset, the added ones."
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class TrainConfig(Section):
    batch_tokens: Tokens | Literal["auto"] = _key(
        4096,
        "How many source tokens, and as many target tokens, one GPU works on at a time, padding included. For a "
        "language model it counts both together. `auto` finds the fastest size that fits.",
    )
    effective_batch_tokens: Tokens | None = _key(
        None,
        "How many go into one update, over all GPUs. At 32,768, with `batch_tokens: 4096`, one GPU adds up the "
        "gradients of eight batches.",
    )
    batch_size: Size | None = _key(
        None, "For your own model, the examples in a batch that is cut from arrays. If unset, 32."
    )
    effective_batch_size: Size | None = _key(
        None, "For your own model, the examples in one update, over all GPUs. It is rounded up to whole batches."
    )
    shuffle: bool | None = _key(
        None,
        "For your own model, whether arrays and a PyDataset are shuffled in each epoch. If unset, true, as in `fit`.",
    )
    max_steps: Count = _key(100_000, "Stop after this many updates.")
    max_epochs: Count | None = _key(None, "Stop after this many passes over the data, if that comes first.")
    label_smoothing: Share = _key(0.1, "The probability spread evenly over the vocabulary.")
    rdrop_weight: NotNegative = _key(
        0.0,
        "Run each batch twice with different dropout, and add this times the KL divergence between the two "
        "predictions to the loss; 0 is off.",
    )
    log_every: Count = _key(100, "Steps between log lines.")
    report_to: Annotated[tuple[Literal["mlflow", "wandb"], ...], BeforeValidator(_allow_one_name)] = _key(
        (), "The trackers that get the config and the metrics live, besides the run's own files."
    )
    eval_every: Count = _key(
        5000, "Steps between evaluations, with `--with_eval`. If unset, your own model has one after each epoch too."
    )
    eval_metric: str = _key(
        "bleu",
        "What picks the best checkpoint: `bleu`, `chrf` or `loss`, with which evaluation does not translate. For your "
        "own model it is `loss`, or the name of one of its metrics.",
    )
    eval_mode: Literal["min", "max"] | None = _key(
        None, "For your own model, which way `eval_metric` is better, where Keras does not say."
    )
    early_stopping: EarlyStopping = _key(EarlyStopping(), "")
    save_every: Count = _key(5000, "Steps between checkpoints.")
    keep_checkpoints: Count = _key(8, "Scheduled checkpoints to keep, besides the best and the newest two.")
    average_last: CountOrZero = _key(0, "Average this many checkpoints when training ends; 0 is off.")
    init_from: Path | None = _key(None, "A run directory or checkpoint to take weights and tokenizer from.")
    freeze: tuple[str, ...] = _key(
        (), "A list of prefixes of weights' names, such as `encoder` or `decoder.0`. Those weights are not trained."
    )
    lora: Annotated[LoraConfig | None, BeforeValidator(_allow_switch)] = _key(None, "")
    kernels: Literal["auto", "fused", "reference"] = _key("auto", "`auto` takes the fused kernels where they apply.")
    fp8_output_layer: bool = _key(
        False, "With `precision: fp8`, multiply the output layer in fp8 too, and not in bf16."
    )
    recompute: bool = _key(False, "Save memory by running each block again for its gradient.")
    monitor_gpus: bool = _key(True, "Record each GPU's load, power and memory while training.")
    reduce_in_16_bits: bool = _key(
        False, "Sum gradients across replicas in 16 bits: in fp16 where that is the precision, else in bf16."
    )
    shard_optimizer: bool = _key(False, "Save memory by dividing the optimizer's moments among the replicas.")
    step_timeout: Annotated[float, Field(ge=1, le=10**7)] = _key(
        600, "A step that takes more seconds than this counts as hung, and ends the job with exit code 3."
    )
    worker_timeout: Annotated[int, Field(ge=3, le=86_400)] = _key(
        60, "With `--distributed`, the seconds of silence after which a worker counts as lost."
    )

    def freezes(self, name: str) -> bool:
        return any(begins_with(name, prefix) for prefix in self.freeze)


class DecodingConfig(Section):
    beam_size: Few = _key(4, "How many candidate translations the search keeps; 1 is greedy search.")
    length_penalty: NotNegative = _key(1.0, "A candidate's log-probability is divided by its length to this power.")
    early_stop: bool = _key(
        False,
        "Stop once `beam_size` hypotheses have ended, though a live one could still win. A run that was stored without "
        "this key has it on, and so translates as it always has.",
    )
    renormalize_logits: bool = _key(
        False, "Share the probability of an imported model's banned tokens among the others, as its settings may ask."
    )
    sampling_topk: Size | None = _key(
        None, "Draw each token at random from this many of the likeliest, in place of searching."
    )
    sampling_topp: Annotated[float, Field(gt=0, le=1)] | None = _key(
        None, "Draw each token from the fewest likeliest ones whose probabilities add up to this."
    )
    sampling_temperature: Annotated[float, Field(ge=1e-4, le=1e4)] | None = _key(
        None,
        "Draw each token at this temperature. At 1 it follows the model's probabilities, and lower is more cautious.",
    )
    seed: CountOrZero = _key(1, "With a line's number, this decides what sampling draws for it.")
    batch_size: Count = _key(128, "The most sentences translated at once.")
    source_prefix: str | None = _key(None, "Text that `translate`, `score` and `evaluate` put before every source.")
    source_language: str | None = _key(
        None, "The language that a multilingual model translates from. If unset, the training corpora's, if they agree."
    )
    target_language: str | None = _key(None, "The same for the language that it translates into.")
    split_sentences: bool = _key(
        True,
        "Translate a line sentence by sentence. If unset, training turns it off where a third of the corpus's sources "
        "hold several sentences.",
    )
    protect_codes: bool = _key(True, "Make tags, format variables, URLs and e-mail addresses come out as they went in.")
    source_tags: tuple[str, ...] = _key(
        (), "Tags, such as `<formal>`, that instruct the model and are no inline codes. If unset, training finds them."
    )
    max_input_length: Count | None = _key(
        None, "A sentence with more tokens is translated in parts, with a warning. If unset, it is training's limit."
    )
    max_output_length: Length | None = _key(
        None,
        "The most tokens in a sentence's translation; reaching it gives a warning. If unset, it may be as long as "
        "training allowed, or as twice its source plus 10.",
    )
    max_scored_length: Length = _key(
        4096, "`score` and `evaluate` refuse a side with more tokens than both this and `data.max_length`."
    )

    @property
    def is_sampling(self) -> bool:
        return bool(self.sampling_topk or self.sampling_topp or self.sampling_temperature)


class Config(Section):
    model_dir: Path | None = _key(None, "The run directory.")
    seed: CountOrZero = _key(1, "Decides initial weights, data order and dropout.")
    precision: Precision = _key("fp32", "`fp32` is true fp32, with TF32 off.")
    tf32: bool | None = _key(None, "TF32 for fp32 matmuls. If unset, on in every precision but `fp32`.")
    backend: Backend | None = _key(None, "If unset, TensorFlow, or JAX where only that is installed.")
    device: Device = _key("auto", "`auto` takes a GPU if there is one.")
    num_gpus: Few | Literal["all"] = _key(
        1, "How many of this machine's GPUs to use, or `all`. With `device: cpu`, they are simulated."
    )
    xla: bool | None = _key(None, "TensorFlow only. If unset, on for GPUs; on a CPU, for the training step alone.")
    data: DataConfig = _key(DataConfig(), "")
    model: Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_in_its_family)] = Field(
        default_factory=lambda: _in_its_family({})
    )
    optimizer: OptimizerConfig = _key(OptimizerConfig(), "")
    train: TrainConfig = _key(TrainConfig(), "")
    decoding: DecodingConfig = _key(DecodingConfig(), "")

    @property
    def trained_languages(self) -> tuple[set[str | None], set[str | None]]:
        """Of the sources and of the targets. None stands for one that is not stated."""
        directions = [corpus.direction(self.data) for corpus in self.data.train or [Corpus()]]
        return {source for source, _ in directions}, {target for _, target in directions}

    @property
    def languages(self) -> tuple[str | None, str | None]:
        """Those to translate between, unless others are asked for."""
        source, target = (each.pop() if len(each) == 1 else None for each in self.trained_languages)
        return self.decoding.source_language or source, self.decoding.target_language or target
