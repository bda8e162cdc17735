"""Adds to a base model's tokenizer what a new corpus needs. Every old token keeps its id."""

from collections.abc import Callable, Iterable, Sequence

from tfmp.config import DataConfig
from tfmp.data.language_codes import is_shaped_like
from tfmp.data.pipeline import PIPELINE_FILE, with_characters
from tfmp.data.readers import read_pairs
from tfmp.data.readers.warnings import collecting_warnings
from tfmp.data.token_cache import in_chunks
from tfmp.data.token_table import TABLE_FILE, dump_tables
from tfmp.data.tokenizer import SHARED_MODEL, SPACE_MARK, Tokenizer, Tokenizers, piece_messages
from tfmp.logs import log, progress_bar

_SIDES = ("source", "target")
_SHOWN = 12


def new_languages(known: Sequence[str], data: DataConfig) -> list[str]:
    """Those of `data.special_tokens` that have the form of the base model's language codes."""
    return [tag for tag in data.special_tokens if is_shaped_like(tag, known) and tag not in known]


def extend_tokenizers(base: Tokenizers, data: DataConfig) -> Tokenizers:
    """First what splits the text gets a piece for each character, and then any list of ids gets those that it lacks."""
    is_joint = base.source.tokens == base.target.tokens  # as a shared embedding needs them to stay
    files, sides, languages = dict(base.files), (base.source, base.target), new_languages(base.languages, data)
    tags = [tag for tag in data.special_tokens if tag not in languages and not all(s.keeps_whole(tag) for s in sides)]
    characters = _collect(base, data, is_joint, lambda side, texts: "".join(side.normalize(texts)))
    for name, side, found in zip(_SIDES, sides, characters, strict=True):
        if side.model:
            file = SHARED_MODEL if SHARED_MODEL in files else f"{name}.{SHARED_MODEL}"
            files[file] = _with_pieces(files[file], found - {"\0", SPACE_MARK}, [] if side.table else tags)
    if pipeline := base.target.pipeline:
        lacking = (each for each in characters[1] if base.target.unknown_id in base.target.encode([each])[0])
        files[PIPELINE_FILE] = with_characters(pipeline.content, lacking)
    if base.target.ids is not None:
        files = _with_tokens(Tokenizers(files, base.source_end_token), data, is_joint, tags, languages)
    extended = Tokenizers(files, base.source_end_token)
    added = dict.fromkeys([*extended.source.tokens[len(base.source) :], *extended.target.tokens[len(base.target) :]])
    shown = f": {' '.join(list(added)[:_SHOWN])!r}{' and more' * (len(added) > _SHOWN)}" if added else ""
    log.info(f"Extended:  the base model's vocabulary by {len(added):,} token(s){shown}")
    return extended


def _collect(
    tokenizers: Tokenizers, data: DataConfig, is_joint: bool, items: Callable[[Tokenizer, list[str]], Iterable[str]]
) -> list[set[str]]:
    """For each side, what `items` finds in its training text."""
    found: list[set[str]] = [set(), set()]
    with progress_bar("Reading text to extend the vocabulary") as advance, collecting_warnings():
        for chunk in (chunk for corpus in data.train for chunk in in_chunks(read_pairs(corpus, data))):
            for index, side in enumerate((tokenizers.source, tokenizers.target)):
                found[index].update(items(side, [pair[index] for pair in chunk if pair[index].strip()] or [""]))
            advance(len(chunk))
    return [found[0] | found[1]] * 2 if is_joint else found


def _with_pieces(content: bytes, characters: set[str], tags: Sequence[str]) -> bytes:
    model = piece_messages().ModelProto.FromString(content)
    pieces = {piece.piece: piece for piece in model.pieces}
    if not tags and characters <= pieces.keys():
        return content
    lowest = min(piece.score for piece in model.pieces)  # so that text which had pieces is split as before
    for tag in tags:
        if tag not in pieces:
            pieces[tag] = model.pieces.add(piece=tag, score=0.0)
        pieces[tag].type = model.SentencePiece.USER_DEFINED
    for character in sorted(characters - pieces.keys()):
        model.pieces.add(piece=character, score=lowest, type=model.SentencePiece.NORMAL)
    return bytes(model.SerializeToString())


def _with_tokens(
    tokenizers: Tokenizers, data: DataConfig, is_joint: bool, tags: Sequence[str], languages: Sequence[str]
) -> dict[str, bytes]:
    files, tables = dict(tokenizers.files), []
    pieces = _collect(tokenizers, data, is_joint, lambda side, texts: (p for each in side.pieces(texts) for p in each))
    for name, side, found in zip(_SIDES, (tokenizers.source, tokenizers.target), pieces, strict=True):
        tokens = [*side.tokens, *sorted((found | {*tags, *languages}) - set(side.tokens))]
        if side.table:
            grown = {"tokens": tuple(tokens), "tags": tuple(dict.fromkeys([*side.table.tags, *tags]))}
            grown |= {"languages": (*tokenizers.languages, *languages)} if languages else {}
            tables.append(side.table.model_copy(update=grown))
        elif len(tokens) > len(side):
            # A list with a token on each line cannot hold one with a line break or a tab in it.
            listed = [*side.tokens, *(token for token in tokens[len(side) :] if token.isprintable())]
            files[f"{name}.vocab"] = "".join(f"{token}\n" for token in listed).encode()
    return files | ({TABLE_FILE: dump_tables(*tables)} if tables else {})
