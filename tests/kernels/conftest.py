from dataclasses import replace

import pytest

from tfmp.kernels import interface
from tfmp.precisions import PRECISIONS


@pytest.fixture
def fp8_from_float32(monkeypatch):
    monkeypatch.setitem(PRECISIONS, "fp8", replace(PRECISIONS["fp8"], policy="float32"))


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 16 tokens."""
    monkeypatch.setattr(interface, "_SMALL_VOCABULARY", 0)
    monkeypatch.setattr(interface, "_CHUNK_BYTES", 1)
