"""`tfmp.decoding.long_lines`, as TensorFlow operations."""

from collections.abc import Callable

import tensorflow as tf

from tfmp.decoding.long_lines import ABBREVIATIONS, CLOSERS, SPACED_ENDS, UNSPACED, UNSPACED_ENDS
from tfmp.engines.base import Tensor
from tfmp.export.saved_model.characters import code_points, is_in

_ANY_LENGTH = tf.TensorShape([None])


def split_line(line: Tensor, count_tokens: Callable[[Tensor], Tensor], most_tokens: int) -> Tensor:
    """The texts of its parts. Each round halves the stretches that are still too long."""
    codes = code_points(line)
    is_space, places = is_in(codes, r"\s"), tf.range(tf.size(codes))
    spaces, others = (tf.boolean_mask(places, mask) for mask in (is_space, ~is_space))

    def stretches(cuts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The start, the length and the text of each one between the cuts that is not blank, without outer spaces."""
        bounds = tf.searchsorted(others, tf.concat([[0], tf.sort(cuts), [tf.size(codes)]], 0))
        first, last = (
            tf.gather(others, tf.boolean_mask(x, bounds[1:] > bounds[:-1])) for x in (bounds[:-1], bounds[1:] - 1)
        )
        texts = tf.strings.unicode_encode(tf.gather(codes, tf.ragged.range(first, last + 1)), "UTF-8")
        return first, last + 1 - first, texts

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

    start = (_sentence_ends(codes), tf.constant(True))
    cuts, _ = tf.while_loop(lambda _, has_cut: has_cut, halve, start, (_ANY_LENGTH, tf.TensorShape([])))
    return stretches(cuts)[2]


def _sentence_ends(codes: Tensor) -> Tensor:
    margin = 1 + max(map(len, ABBREVIATIONS))
    padded, size = tf.pad(codes, [[margin, 1]]), tf.size(codes)  # with NUL, which is of no class below

    def at(places: Tensor, kind: str | Callable[[str], bool]) -> Tensor:
        return is_in(tf.gather(padded, places + margin), kind)

    def past(places: Tensor, kind: str) -> Tensor:
        """The first place from each of these on that is not of that kind."""
        everywhere = tf.range(size + 1)
        others = tf.boolean_mask(everywhere, ~at(everywhere, kind))
        return tf.gather(others, tf.searchsorted(others, places))

    places = tf.range(size)
    is_full_stop = tf.equal(codes, ord("."))
    for letters in ABBREVIATIONS:
        matches = [at(places - len(letters) + offset, letter) for offset, letter in enumerate(letters)]
        is_full_stop &= ~tf.reduce_all([*matches, ~at(places - len(letters) - 1, r"\w")], axis=0)
    after_closers = past(places + 1, CLOSERS)
    is_end = (is_full_stop | at(places, SPACED_ENDS)) & at(after_closers, r"\s")
    is_end |= at(places, UNSPACED_ENDS) & ~at(places + 1, UNSPACED_ENDS)
    ends = past(tf.boolean_mask(after_closers, is_end), r"\s")
    return tf.boolean_mask(ends, ~at(ends, str.islower))


def join_parts(parts: Tensor, line_of_part: Tensor, lines: Tensor) -> Tensor:
    def previous(x: Tensor) -> Tensor:
        return tf.roll(x, 1, axis=0)

    starts_unspaced, ends_unspaced = (
        tf.strings.regex_full_match(parts, f"(?s){each}") for each in (f"{UNSPACED}.*", f".*{UNSPACED}")
    )
    follows = tf.equal(line_of_part, previous(line_of_part)) & (tf.range(tf.size(parts)) > 0)
    spaced = tf.where(follows & ~(starts_unspaced & previous(ends_unspaced)), " " + parts, parts)
    return tf.strings.unsorted_segment_join(spaced, line_of_part, lines)
