"""The fixed tables that tell a Transformer where each token stands. It imports no framework."""

import numpy as np

SINUSOIDS = ("concatenated", "interleaved", "marian", "m2m_100")
UNUSED_POSITIONS = 2  # a learned table begins with these rows, as BART's does


def waves(size: int, layout: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Each column's frequency, whether it is a cosine, and the number of the first position."""
    half = size // 2
    frequencies = 10_000.0 ** (-np.arange(half) / (half - 1 if layout in ("concatenated", "m2m_100") else half))
    if layout == "interleaved":
        return np.repeat(frequencies, 2), np.arange(size) % 2 == 1, 0
    return np.tile(frequencies, 2), np.arange(size) >= half, {"concatenated": 1, "marian": 0, "m2m_100": 2}[layout]


def rotary_frequencies(head_size: int, base: float) -> np.ndarray:
    return base ** (-np.arange(head_size // 2) / (head_size // 2))


def position_table(length: int, size: int, layout: str) -> np.ndarray:
    frequencies, is_cosine, first = waves(size, layout)
    angles = np.arange(first, first + length)[:, None] * frequencies
    return np.where(is_cosine, np.cos(angles), np.sin(angles)).astype(np.float32)
