"""`tfmp.generate.parts`, as TensorFlow operations."""

from collections.abc import Callable

import tensorflow as tf

from tfmp.engines.base import Tensor
from tfmp.export.saved_model.characters import code_points, has
from tfmp.generate.sentences import CUT, RULES, SPACE, UNSPACED

_ANY_LENGTH = tf.TensorShape([None])


def split_line(line: Tensor, count_tokens: Callable[[Tensor], Tensor], most_tokens: int) -> tuple[Tensor, Tensor]:
    """The texts of its parts, and the gaps around them. Each round halves the stretches that are still too long."""
    codes = code_points(line)
    is_space, places = has(tf.strings.unicode_encode(codes[:, None], "UTF-8"), SPACE), tf.range(tf.size(codes))
    spaces, others = (tf.boolean_mask(places, mask) for mask in (is_space, ~is_space))

    def between(starts: Tensor, stops: Tensor) -> Tensor:
        return tf.strings.unicode_encode(tf.gather(codes, tf.ragged.range(starts, stops)), "UTF-8")

    def stretches(cuts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The start, the length and the text of each one between the cuts that is not blank, without outer spaces."""
        bounds = tf.searchsorted(others, tf.concat([[0], tf.sort(cuts), [tf.size(codes)]], 0))
        first, last = (
            tf.gather(others, tf.boolean_mask(x, bounds[1:] > bounds[:-1])) for x in (bounds[:-1], bounds[1:] - 1)
        )
        return first, last + 1 - first, between(first, last + 1)

    def halve(cuts: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        starts, lengths, texts = stretches(cuts)
        tokens = count_tokens(texts)
        starts, lengths, tokens = (
            tf.boolean_mask(x, (tokens > most_tokens) & (lengths > 1)) for x in (starts, lengths, tokens)
        )
        count = tf.cast(-(-tokens // most_tokens), tf.int64)
        wanted = starts + tf.cast(tf.cast(lengths, tf.int64) * (count // 2) // count, tf.int32)
        first_space, next_space, stop = (tf.searchsorted(spaces, x) for x in (starts, wanted, starts + lengths))
        at_space = tf.gather(tf.pad(spaces, [[1, 0]]), tf.minimum(next_space + 1, stop))
        new_cuts = tf.where(stop > first_space, at_space, tf.maximum(wanted, starts + 1))
        return tf.concat([cuts, new_cuts], 0), tf.size(new_cuts) > 0

    start = (_sentence_ends(line), tf.constant(True))
    cuts, _ = tf.while_loop(lambda _, has_cut: has_cut, halve, start, (_ANY_LENGTH, tf.TensorShape([])))
    starts, lengths, texts = stretches(cuts)
    return texts, between(tf.concat([[0], starts + lengths], 0), tf.concat([starts, [tf.size(codes)]], 0))


def _sentence_ends(line: Tensor) -> Tensor:
    for pattern, replacement in RULES:
        line = tf.strings.regex_replace(line, pattern, replacement)
    return tf.cumsum(tf.strings.length(tf.strings.split(line, CUT)[:-1], "UTF8_CHAR"))


def join_parts(texts: tf.RaggedTensor, gaps: tf.RaggedTensor) -> Tensor:
    """A row for each line."""
    flat, before = texts.flat_values, gaps[:, :-1].flat_values
    is_first = tf.equal(tf.ragged.range(texts.row_lengths()).flat_values, 0)
    is_unspaced = has(flat, f"^{UNSPACED}") & tf.roll(has(flat, f"{UNSPACED}\\z"), 1, axis=0)
    follows_script = ~is_first & (tf.equal(before, "") | tf.equal(before, " "))
    spaced = tf.where(follows_script, tf.where(is_unspaced, "", " "), before) + flat
    return tf.strings.reduce_join(texts.with_flat_values(spaced), axis=1) + gaps[:, -1:].flat_values
