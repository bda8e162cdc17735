"""Python's classes of characters, in a TensorFlow graph, whose own regular expressions class some differently."""

import functools
import re
import sys
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfmp.engines.base import Tensor


def code_points(text: Tensor) -> Tensor:
    return tf.strings.unicode_decode(text, "UTF-8", errors="strict")


def is_in(codes: Tensor, kind: str | Callable[[str], bool]) -> Tensor:
    """`kind` is a pattern for one character, or a test of one."""
    return tf.searchsorted(_borders(kind), codes, side="right") % 2 > 0


@functools.cache
def _borders(kind: str | Callable[[str], bool]) -> np.ndarray:
    """The code points at which membership changes."""
    test = re.compile(kind).match if isinstance(kind, str) else kind
    members = np.fromiter((bool(test(chr(code))) for code in range(sys.maxunicode + 1)), bool)
    return np.flatnonzero(np.diff(members, prepend=False)).astype(np.int32)


def is_blank(texts: Tensor) -> Tensor:
    codes = code_points(texts)
    return tf.reduce_all(codes.with_flat_values(is_in(codes.flat_values, r"\s")), axis=1)
