"""OpenNMT-tf's vocabularies and tokenizers. One that would give other ids here is refused."""

from pathlib import Path

from tfmp.config.yaml_tree import parse_yaml, read_yaml
from tfmp.data.tokenizer import SHARED_MODEL, Tokenizers, load_words, read_tokenizer_files
from tfmp.importers.opennmt.config import TheirConfig

_SIDES = ("source", "target")
_SAMPLING = ("sp_nbest_size", "sp_alpha", "nbest_size", "alpha")
_OFF = (None, "", "false", "no", "off")
_LISTED_UNKNOWN = "<listed_unk>"
_REMEDY = (
    "tfmp has SentencePiece alone, or text split on spaces. Tokenize the text first (onmt-tokenize-text), "
    "and import with both `source_tokenization` and `target_tokenization` null"
)


def carry_tokenizers(opennmt: TheirConfig, model_dir: Path | None) -> Tokenizers:
    paths = {}
    for side in _SIDES:
        key = f"data.{side}_vocabulary"
        paths[f"{side}.vocab"] = _existing(opennmt, key, model_dir)
        if model := _sentencepiece_model(opennmt, f"data.{side}_tokenization", model_dir):
            paths[f"{side}.{SHARED_MODEL}"] = model
    files = read_tokenizer_files(paths, as_stored=True)
    source, target = (files.get(f"{side}.{SHARED_MODEL}") for side in _SIDES)
    if (source is None) != (target is None):
        key = f"data.{'source' if source else 'target'}_tokenization"
        raise opennmt.refusal(key, f"uses SentencePiece, and the other side does not. For both sides alike, {_REMEDY}")
    if source and source == target:
        files = {name: content for name, content in files.items() if name.endswith(".vocab")} | {SHARED_MODEL: source}
    for side in _SIDES:
        name = f"{side}.vocab"
        files[name] = _with_hf_ids(opennmt, f"data.{side}_vocabulary", files[name], paths[name])
    return Tokenizers(files, _source_has_end_token(opennmt))


def _existing(opennmt: TheirConfig, key: str, model_dir: Path | None) -> Path:
    path = opennmt.path(key, model_dir)
    if path is None:
        raise opennmt.refusal(key, "is not set. Give --config every file that onmt-main had")
    if not path.is_file():
        raise opennmt.refusal(key, f"is {path}, which is no file. Correct it, or run this where onmt-main ran")
    return path


def _with_hf_ids(opennmt: TheirConfig, key: str, content: bytes, path: Path) -> bytes:
    """OpenNMT-tf fixes the start and end ids, and gives unknown tokens the id after the last line."""
    words = load_words(content, str(path))
    if words[1:3] != ["<s>", "</s>"]:
        raise opennmt.refusal(
            key, f"is {path}, whose lines 2 and 3 are not <s> and </s>. Make it with onmt-build-vocab"
        )
    if "<unk>" not in words:
        return content
    opennmt.change(
        key,
        f"OpenNMT-tf gave the line <unk> an id apart from that of unknown tokens. It is now {_LISTED_UNKNOWN}; "
        "write that wherever your text has a literal <unk>.",
    )
    return "".join(f"{_LISTED_UNKNOWN if word == '<unk>' else word}\n" for word in words).encode()


def _sentencepiece_model(opennmt: TheirConfig, key: str, model_dir: Path | None) -> Path | None:
    if (text := opennmt.text(key)) and text.lstrip().startswith("{"):
        opennmt.merge(parse_yaml(text, opennmt.origin(key), numbered=False), Path(), key)
    elif text:
        file = _existing(opennmt, key, model_dir)
        opennmt.merge(read_yaml(file), file, key)
    if not opennmt.keys_under(key):
        return None
    kind = opennmt.text(f"{key}.type")
    params = f"{key}.params" if kind else key
    if kind == "SpaceTokenizer":
        opennmt.value(f"{params}.in_graph")
        return None
    if kind == "SentencePieceTokenizer":
        model_key, harmless = "model", {}
    elif kind in (None, "OpenNMTTokenizer"):
        model_key, harmless = "sp_model_path", {"mode": ("none",), "spacer_annotate": ("true", "yes", "on")}
        mode = opennmt.text(f"{params}.mode") or "conservative"
        if mode != "none" or not opennmt.value(f"{params}.{model_key}"):
            raise opennmt.refusal(key, f"is OpenNMTTokenizer in mode {mode}, not SentencePiece alone. {_REMEDY}")
    else:
        raise opennmt.refusal(key, f"is {kind}. {_REMEDY}")
    for option in opennmt.keys_under(params):
        name, value = option.removeprefix(f"{params}."), opennmt.value(option)
        if name in _SAMPLING:
            opennmt.leave(option, "tfmp does not sample segmentations; it always takes the likeliest.")
        elif name != model_key and (value and str(value).lower()) not in (*_OFF, *harmless.get(name, ())):
            raise opennmt.refusal(option, f"changes the tokens. {_REMEDY}")
    return _existing(opennmt, f"{params}.{model_key}", model_dir)


def _source_has_end_token(opennmt: TheirConfig) -> bool:
    start = "data.source_sequence_controls.start"
    if opennmt.switch(start):
        raise opennmt.refusal(start, "is on, and tfmp puts no start token before the source. Train such a model anew")
    for key in opennmt.keys_under("data.target_sequence_controls"):
        if opennmt.switch(key) is False:
            raise opennmt.refusal(key, "is off, and tfmp's targets have a start and an end token. Train anew")
    return bool(opennmt.switch("data.source_sequence_controls.end"))
