import subprocess
import sys
from pathlib import Path

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from tfmp.data.piece_model import UNIGRAM, PieceModel, PieceType

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = ("format_1/run/sentencepiece.model", "huggingface/t5/spiece.model", "huggingface/marian/source.spm")


def used_fields(model):
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    rules = normalizer.precompiled_charsmap, normalizer.remove_extra_whitespaces
    return pieces, trainer.model_type, trainer.unk_piece, rules


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_read_and_changed_as_sentencepiece_would_and_loses_nothing(name):
    content = (FIXTURES / name).read_bytes()
    ours, theirs = PieceModel.FromString(content), ModelProto.FromString(content)
    assert used_fields(ours) == used_fields(theirs)
    for model in (ours, theirs):
        model.pieces.add(piece="<2el>", score=-1.5, type=PieceType.USER_DEFINED)
        model.trainer_spec.model_type, model.trainer_spec.unk_piece = TrainerSpec.BPE, "<?>"
        model.normalizer_spec.remove_extra_whitespaces = False
    assert ModelProto.FromString(ours.SerializeToString()) == theirs


def test_the_defaults_and_constants_are_sentencepieces():
    ours, theirs = PieceModel(), ModelProto()
    for model in (ours, theirs):
        model.pieces.add()
    assert used_fields(ours) == used_fields(theirs)
    assert UNIGRAM == TrainerSpec.UNIGRAM
    assert all(kind == ModelProto.SentencePiece.Type.Value(kind.name) for kind in PieceType)


def test_training_and_importing_do_without_the_module_that_needs_the_newest_protobuf():
    code = (
        "import sys, tfmp.api.train, tfmp.huggingface.t5_tokenizer\n"
        "print('sentencepiece.sentencepiece_model_pb2' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
