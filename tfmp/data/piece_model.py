"""A SentencePiece model as data that can be read and changed.

SentencePiece's own generated module refuses any protobuf older than the one that made it, and older TensorFlows need
those. So the fields that tfmp uses are declared here. Protobuf carries all others through unchanged.
"""

from enum import IntEnum
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

_SCHEMA = """
name: "tfmp/piece_model.proto"
package: "tfmp"
message_type {
  name: "Piece"
  field { name: "piece" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
  field { name: "score" number: 2 label: LABEL_OPTIONAL type: TYPE_FLOAT }
  field { name: "type" number: 3 label: LABEL_OPTIONAL type: TYPE_INT32 default_value: "1" }
}
message_type {
  name: "Trainer"
  field { name: "model_type" number: 3 label: LABEL_OPTIONAL type: TYPE_INT32 default_value: "1" }
  field { name: "unk_piece" number: 45 label: LABEL_OPTIONAL type: TYPE_STRING default_value: "<unk>" }
}
message_type {
  name: "Normalizer"
  field { name: "precompiled_charsmap" number: 2 label: LABEL_OPTIONAL type: TYPE_BYTES }
  field { name: "remove_extra_whitespaces" number: 4 label: LABEL_OPTIONAL type: TYPE_BOOL default_value: "true" }
}
message_type {
  name: "Model"
  field { name: "pieces" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".tfmp.Piece" }
  field { name: "trainer_spec" number: 2 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: ".tfmp.Trainer" }
  field { name: "normalizer_spec" number: 3 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: ".tfmp.Normalizer" }
}
"""
_FILE = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())

PieceModel: Any = message_factory.GetMessages([_FILE])["tfmp.Model"]
UNIGRAM = 1  # of `trainer_spec.model_type`


class PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
