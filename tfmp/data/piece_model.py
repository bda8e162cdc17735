"""A SentencePiece model as data that can be read and changed."""

from typing import Any

from sentencepiece import sentencepiece_model_pb2

PieceModel: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
Piece: Any = PieceModel.SentencePiece
UNIGRAM = 1  # of `trainer_spec.model_type`
