"""`data.extend_vocabulary`, for each kind of tokenizer."""

import pytest

from tests.pretrained import imported
from tests.support import FIXTURES, tiny_config
from tfmp.checkpoints.trained import open_trained
from tfmp.config import load_config
from tfmp.data.extension import extend_tokenizers
from tfmp.data.tokenizer import SHARED_MODEL, Tokenizers
from tfmp.data.tokenizer_training import tokenizers_for

SOURCE, TARGET = "one \u0436\u0443\u043a <2el> cat", "\u03ba\u03b1\u03bb\u03ae \u03bc\u03ad\u03c1\u03b1"
OPENNMT = FIXTURES / "opennmt"


def parent_tokenizers(kind, tmp_path):
    if kind in ("marian", "t5", "flan_t5"):
        return open_trained(imported(kind, tmp_path / "parent")).tokenizers
    if kind in ("bytes", "no bytes"):
        return tokenizers_for(tiny_config(f"data.byte_fallback={kind == 'bytes'}").data)
    files = dict.fromkeys(("source.vocab", "target.vocab"), (OPENNMT / "pieces.vocab").read_bytes())
    return Tokenizers(files | ({SHARED_MODEL: (OPENNMT / "pieces.model").read_bytes()} if kind == "list" else {}), True)


@pytest.mark.parametrize("kind", ["bytes", "no bytes", "list", "words", "marian", "t5", "flan_t5"])
def test_new_text_comes_back_exactly_and_old_text_keeps_its_ids(kind, tmp_path):
    (tmp_path / "new.tsv").write_text(f"{SOURCE}\t{TARGET}\n", encoding="utf-8")
    data = load_config([{"data": {"train": {"path": tmp_path / "new.tsv"}, "special_tokens": ["<2el>"]}}]).data
    parent = parent_tokenizers(kind, tmp_path)
    extend_tokenizers(parent, data).save(tmp_path)
    extended = Tokenizers.from_directory(tmp_path, True)
    assert extended.source.tokens == extended.target.tokens
    assert extended.target.tokens[: len(parent.target)] == parent.target.tokens
    assert extended.source.keeps_whole("<2el>")
    assert extended.source.unknown_id not in extended.source.encode([SOURCE])[0]
    (ids,) = extended.target.encode([TARGET])
    assert extended.target.decode(ids) == TARGET and not set(ids) & set(extended.target.byte_ids)
    old = [
        line
        for line in ("one", "two", "three", "eins")
        if parent.source.unknown_id not in parent.source.encode([line])[0]
    ]
    assert extended.source.encode(old or [""]) == parent.source.encode(old or [""])
    assert extend_tokenizers(extended, data).digest == extended.digest
