"""Keys that are each valid, and cannot hold together."""

import codecs
import os
import re
import string
from collections.abc import Iterator
from pathlib import Path

from tfmp.config.explain import dotted
from tfmp.config.formats import is_archive, is_glob, refusal_of_format
from tfmp.config.keys import Problem
from tfmp.config.schema import Config, Corpus, DataConfig, TrainConfig
from tfmp.config.yaml_tree import KeyPath

_RESERVED_PIECES = re.compile("<(/?s|unk|pad|0x[0-9A-F]{2})>")


def find_conflicts(config: Config) -> Iterator[Problem]:
    if config.precision == "tf32" and config.tf32 is False:
        yield ("tf32",), "precision tf32 conflicts with turning TF32 off. Use precision fp32 for that."
    if config.backend == "jax" and config.xla is False:
        yield ("xla",), "JAX always compiles with XLA. Remove `xla`, or use the TensorFlow backend."
    yield from config.model.conflicts()
    yield from _data_conflicts(config.data)
    yield from _train_conflicts(config.train, config.data.max_length)
    if config.data.train:
        yield from _keys_of_own_models(config.train)
    if config.data.extend_vocabulary and not config.train.init_from:
        yield (
            ("data", "extend_vocabulary"),
            "`data.extend_vocabulary` extends the tokenizer of `train.init_from`. Set that too, or remove it.",
        )
    if not config.train.init_from or "max_length" in config.data.model_fields_set:  # or else it is yet to be inherited
        yield from length_conflicts(config.data)
    yield from model_conflicts(config)
    if config.train.lora and config.optimizer.name == "muon":
        yield ("optimizer", "name"), "Muon updates whole matrices, which `train.lora` freezes. Use adamw."
    if config.optimizer.decay == "cosine" and config.optimizer.warmup_steps >= config.train.max_steps:
        yield (
            ("optimizer", "warmup_steps"),
            f"cosine decay needs `optimizer.warmup_steps` ({config.optimizer.warmup_steps}) below "
            f"`train.max_steps` ({config.train.max_steps}). Lower the first or raise the second.",
        )


def model_conflicts(config: Config) -> Iterator[Problem]:
    """These can also arise once a fine-tuned run has inherited its base model's settings."""
    if config.data.max_length > (limit := config.model.position_limit or config.data.max_length):
        yield (
            ("data", "max_length"),
            f"`data.max_length` ({config.data.max_length}) is more than the model's {limit} positions. Lower it.",
        )
    if (
        config.model.is_decoder_only
        and config.data.truncate
        and sum(config.data.length_limits) > config.data.max_length
    ):
        yield (
            ("data", "truncate"),
            "A language model's row holds both sides, so `data.truncate` needs `data.max_source_length` and "
            f"`data.max_target_length`. Make them add up to at most `data.max_length` ({config.data.max_length}).",
        )
    has_dropout = any(getattr(config.model, key) for key in config.model.dropout_keys())
    if config.train.rdrop_weight and not has_dropout:
        yield (
            ("train", "rdrop_weight"),
            "`train.rdrop_weight` compares two passes with different dropout, and this model has none. "
            "Set `model.dropout`, or remove it.",
        )


def length_conflicts(data: DataConfig) -> Iterator[Problem]:
    for key in ("max_source_length", "max_target_length"):
        if not 2 <= (getattr(data, key) or 2) <= max(2, data.max_length):
            yield (
                ("data", key),
                f"`data.{key}` must lie between 2 and `data.max_length` ({data.max_length}). Change either.",
            )


def _data_conflicts(data: DataConfig) -> Iterator[Problem]:
    for index, corpus in enumerate(data.train):
        yield from _corpus_conflicts(corpus, ("data", "train", index), data)
        if corpus.name is not None:
            yield ("data", "train", index, "name"), "only the sets of `data.eval` have a `name`. Remove it."
    yield from _eval_conflicts(data)
    if len({corpus.weight is None for corpus in data.train}) > 1:
        yield ("data", "train"), "only some corpora in `data.train` have a weight. Give one to all or none."
    if data.temperature and any(corpus.weight for corpus in data.train):
        yield ("data", "temperature"), "`data.temperature` works out the weights. Remove it, or the corpora's own."
    if data.filters.eval_overlap and not data.eval:
        yield ("data", "filters", "eval_overlap"), "`eval_overlap` compares with `data.eval`. Add that, or remove it."
    if data.prompt is not None and (problem := prompt_problem(data.prompt)):
        yield ("data", "prompt"), f"`data.prompt` {problem}"
    if data.max_length < 2:
        yield ("data", "max_length"), "`data.max_length` counts the end token too. Make it at least 2."
    for index, token in enumerate(data.special_tokens):
        if not re.fullmatch(r"[^\s\0\u2581\ud800-\udfff]{1,256}", token) or _RESERVED_PIECES.fullmatch(token):
            yield (
                ("data", "special_tokens", index),
                f"{token!r:.80} cannot be in `data.special_tokens`. Choose a short tag without spaces, such as <2de>, "
                "and not one of <s>, </s>, <unk> and <pad>.",
            )
        elif token in data.special_tokens[:index]:
            yield ("data", "special_tokens", index), f"`data.special_tokens` has {token!r} twice. List it once."
    for kind in ("sentencepiece_model", "vocabulary"):
        given = [key for key in (f"source_{kind}", f"target_{kind}") if getattr(data, key)]
        if len(given) == 1:
            yield ("data", given[0]), f"`data.{given[0]}` needs the same key for the other side. Set both."
    if data.token_table and (
        data.source_vocabulary
        or not (data.sentencepiece_model or data.source_sentencepiece_model or data.tokenizer_json)
    ):
        yield (
            ("data", "token_table"),
            "`data.token_table` goes with a SentencePiece model, and with no vocabulary. To train a model that "
            "`tfmp import_hf` wrote, remove these keys and set `train.init_from`.",
        )
    if data.tokenizer_json and (not data.token_table or data.sentencepiece_model or data.source_sentencepiece_model):
        yield (
            ("data", "tokenizer_json"),
            "`data.tokenizer_json` goes with `data.token_table` alone. Run `tfmp import_hf` on its model, remove these "
            "keys and set `train.init_from`.",
        )
    if data.sentencepiece_model and data.source_sentencepiece_model:
        yield (
            ("data", "sentencepiece_model"),
            "`data.sentencepiece_model` serves both sides. Remove it, or remove the models for each side.",
        )


def prompt_problem(prompt: str) -> str | None:
    remedy = "Use {source}, {source_language} and {target_language}, and write any other brace twice."
    try:
        fields = [field + (spec or "") for _, field, spec, _ in string.Formatter().parse(prompt) if field is not None]
    except ValueError:
        return f"has a brace on its own. {remedy}"
    if others := [field for field in fields if field not in ("source", "source_language", "target_language")]:
        return f"has {{{others[0]}}}. {remedy} The translation follows the prompt."
    if re.search("[\0\ud800-\udfff]", prompt):
        return "has a character that is no text. Remove it."
    return None if fields.count("source") == 1 else "needs {source} exactly once, as in 'Translate: {source}'."


def _eval_conflicts(data: DataConfig) -> Iterator[Problem]:
    names = [corpus.name for corpus in data.eval_sets]
    for index, corpus in enumerate(data.eval_sets):
        path: KeyPath = ("data", "eval") if corpus is data.eval else ("data", "eval", index)
        yield from _corpus_conflicts(corpus, path, data)
        if corpus.weight:
            yield (*path, "weight"), "a weight has no effect on evaluation. Remove it."
        if corpus.name is None and len(names) > 1:
            yield path, "each of several evaluation sets needs a name for the log. Add one, as in `name: news`."
        elif corpus.name is not None and not re.fullmatch(r"\w[\w .+-]{0,39}", corpus.name):
            yield (*path, "name"), f"{corpus.name!r:.60} cannot name a set. Use up to 40 letters, digits and dashes."
        elif corpus.name in names[:index]:
            yield (*path, "name"), f"two evaluation sets are named {corpus.name!r}. Rename one."


def _corpus_conflicts(corpus: Corpus, path: KeyPath, data: DataConfig) -> Iterator[Problem]:
    kinds = [corpus.source or corpus.target, corpus.path, corpus.tfds, corpus.generated]
    if sum(kind is not None for kind in kinds) != 1 or (corpus.source is None) != (corpus.target is None):
        hint = " To pick columns of `path`, use `source_column` and `target_column`." if corpus.path else ""
        yield path, f"`{dotted(path)}` needs exactly one of: `source` with `target`, `path`, `tfds`, `generated`.{hint}"
        return
    # A folder, a glob or an archive may hold any format, and a folder may not be on this machine yet.
    is_container = bool(corpus.path) and not corpus.file_format
    if corpus.path and is_container and not _may_hold_files(corpus.path):
        remedy = "shows no format in its name. Add `format`, such as tsv, csv, json or tmx."
        yield (*path, "path"), f"{corpus.path.name} {refusal_of_format(corpus.path.name) or remedy}"
        return
    is_files, has_cells = (
        bool(corpus.source or corpus.path),
        corpus.file_format in ("tsv", "csv", "xlsx") or is_container,
    )
    applying = {"split": not is_files, "header": has_cells, "delimiter": has_cells and corpus.file_format != "xlsx"}
    applying |= {"sheet": corpus.file_format == "xlsx" or is_container}
    applying |= dict.fromkeys(("encoding", "members", "max_unpack_ratio"), is_files)
    applying |= dict.fromkeys(("format", "source_column", "target_column", "skip_bad_rows"), bool(corpus.path))
    for key, applies in applying.items():
        if getattr(corpus, key) is not None and not applies:
            yield (*path, key), f"`{key}` has no effect on this kind of corpus. Remove it."
    if corpus.path:
        yield from _column_conflicts(corpus, path, has_cells)
    if corpus.delimiter not in (None, "tab") and not re.fullmatch(r'[^\w" \r\n\0]', str(corpus.delimiter)):
        yield (*path, "delimiter"), "`delimiter` is one punctuation mark in quotes, such as ';', or the word tab."
    if corpus.generated and corpus.split not in (None, "train", "validation", "test"):
        yield (*path, "split"), "a generated corpus has the splits train, validation and test. Pick one."
    if corpus.tfds and not all(corpus.languages(data)):
        yield path, "a TFDS corpus needs `data.source_language` and `data.target_language`. Set both."
    if re.search("[\n\0\ud800-\udfff]", corpus.source_prefix or ""):
        yield (*path, "source_prefix"), "`source_prefix` has a line break or a character that is no text. Remove it."
    if corpus.encoding and not is_text_encoding(corpus.encoding):
        yield (*path, "encoding"), f"{corpus.encoding!r} is no known encoding. Use a name such as cp1252."


def _may_hold_files(path: Path) -> bool:
    return is_archive(path.name) or is_glob(path) or os.path.isdir(path) or not path.suffix  # noqa: PTH112 (never raises)


def _column_conflicts(corpus: Corpus, path: KeyPath, is_table: bool) -> Iterator[Problem]:
    source, target = corpus.source_column, corpus.target_column
    key = (*path, "target_column" if source is None else "source_column")
    if type(source) is not type(target):
        yield key, "`source_column` and `target_column` go together. Set both to names, or both to positions."
    elif source is not None and source == target:
        yield key, "`source_column` and `target_column` are the same. Change one."
    elif isinstance(source, int) and isinstance(target, int):
        if not is_table:
            yield key, "only tables and workbooks have positions. Give keys or language codes."
        elif min(source, target) < 1:
            yield key, "columns count from 1. Raise `source_column` and `target_column`."
    elif source is not None and corpus.header is False:
        yield key, "columns have no names with `header: false`. Give positions from 1."


def is_text_encoding(name: str) -> bool:
    """Python's codecs also hold compressors and escapes, which can yield what is not text."""
    try:
        b"a\0\0\0".decode(name, "ignore")
        return codecs.lookup(name).name not in ("unicode-escape", "raw-unicode-escape", "utf-7", "punycode")
    except (LookupError, ValueError):
        return False


def _keys_of_own_models(train: TrainConfig) -> Iterator[Problem]:
    remedies = {"batch_size": "Use `train.batch_tokens`", "effective_batch_size": "Use `train.effective_batch_tokens`"}
    for key in ("batch_size", "effective_batch_size", "shuffle", "eval_mode"):
        if getattr(train, key) is not None:
            yield ("train", key), f"`train.{key}` is for your own Keras model. {remedies.get(key, 'Remove it')}."
    if train.eval_metric not in ("loss", "bleu", "chrf"):
        yield ("train", "eval_metric"), f"`train.eval_metric` is {train.eval_metric!r}. Use loss, bleu or chrf."


def _train_conflicts(train: TrainConfig, max_length: int) -> Iterator[Problem]:
    batch, effective = train.batch_tokens, train.effective_batch_tokens
    if batch == "auto" and effective is None:
        yield (
            ("train", "batch_tokens"),
            "`train.batch_tokens: auto` searches within `train.effective_batch_tokens`. Set that too.",
        )
    for key, tokens in (("batch_tokens", batch), ("effective_batch_tokens", effective)):
        if isinstance(tokens, int) and tokens < max_length:
            yield (
                ("train", key),
                f"`train.{key}` ({tokens}) holds no row of `data.max_length` ({max_length}). Raise it.",
            )
    if train.average_last > train.keep_checkpoints:
        yield (
            ("train", "average_last"),
            f"`train.average_last` ({train.average_last}) is more than `train.keep_checkpoints` "
            f"({train.keep_checkpoints}). Keep more, or average fewer.",
        )
