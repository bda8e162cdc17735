"""`tfmp.data.tokenizer.Tokenizer`, as TensorFlow operations."""

import re

import tensorflow as tf
import tensorflow_text

from tfmp.data.tokenizer import SPACE_MARK, Tokenizer
from tfmp.engines.base import Tensor
from tfmp.export.saved_model.characters import code_points, is_blank


class GraphTokenizer(tf.Module):
    def __init__(self, original: Tokenizer) -> None:
        super().__init__()
        self._original = lambda: original  # hidden from the checkpoint, which would try to track its lists
        self._splitter = self._ids = None
        if original.model:
            self._splitter = tensorflow_text.SentencepieceTokenizer(
                original.model, tf.int32 if original.ids is None else tf.string
            )
        if original.ids is not None:
            pairs = tf.lookup.KeyValueTensorInitializer(
                list(original.ids), list(original.ids.values()), value_dtype=tf.int32
            )
            self._ids = tf.lookup.StaticHashTable(pairs, original.unknown_id)

    def encode(self, texts: Tensor) -> tf.RaggedTensor:
        original, texts = self._original(), tf.where(is_blank(texts), "", texts)
        if not original.escapes_space_marks:
            return self._split(texts)
        ids, codes = self._split(tf.strings.regex_replace(texts, SPACE_MARK, "\0")), code_points(texts).flat_values
        # Each NUL among the ids stands for the next NUL or mark of the text. A mark takes three bytes.
        is_mark = tf.boolean_mask(codes, tf.equal(codes, 0) | tf.equal(codes, ord(SPACE_MARK))) > 0
        marks = tf.boolean_mask(tf.where(tf.equal(ids.flat_values, original.byte_ids[0])), is_mark)
        spelt = tf.tile([[original.byte_ids[value] for value in SPACE_MARK.encode()]], [tf.shape(marks)[0], 1])
        wide = tf.tensor_scatter_nd_update(
            tf.pad(ids.flat_values[:, None], [[0, 0], [0, 2]], constant_values=-1), marks, spelt
        )
        return ids.with_values(tf.RaggedTensor.from_tensor(wide, padding=-1)).merge_dims(1, 2)

    def decode(self, ids: tf.RaggedTensor) -> Tensor:
        original = self._original()
        if silent := sorted(original.silent_ids):
            ids = tf.ragged.boolean_mask(
                ids, ids.with_flat_values(tf.reduce_all(ids.flat_values[:, None] != silent, 1))
            )
        if self._splitter is None:
            return tf.strings.reduce_join(tf.gather(original.tokens, ids), axis=1, separator=" ")
        if self._ids is None:
            return self._splitter.detokenize(ids)
        texts = self._splitter.detokenize(tf.gather(original.tokens, ids))
        if original.table is None or original.byte_ids:
            return texts
        return tf.strings.regex_replace(tf.strings.regex_replace(texts, SPACE_MARK, " "), "^ +| +$", "")

    def _split(self, texts: Tensor) -> tf.RaggedTensor:
        table = self._original().table
        if self._splitter is None:
            words = tf.strings.split(tf.strings.regex_replace(texts, "\t", " "), " ")
            pieces = tf.ragged.boolean_mask(words, words != "")
        elif table and table.tags:
            tags = "|".join(map(re.escape, sorted(table.tags, key=len, reverse=True)))
            # At a byte that UTF-8 never has, since tensorflow-text's own splitting stops at a NUL.
            parts = tf.strings.split(tf.strings.regex_replace(texts, tags, b"\xff\\0\xff"), b"\xff")
            is_tag = tf.strings.regex_full_match(parts.flat_values, tags)
            whole = tf.RaggedTensor.from_row_lengths(
                tf.boolean_mask(parts.flat_values, is_tag), tf.cast(is_tag, tf.int64)
            )
            split = self._splitter.tokenize(tf.where(is_tag, "", parts.flat_values))
            pieces = parts.with_values(tf.concat([whole, split], axis=1)).merge_dims(1, 2)
        else:
            pieces = self._splitter.tokenize(texts)
        return pieces if self._ids is None else pieces.with_flat_values(self._ids.lookup(pieces.flat_values))
