"""Marian, the architecture of the OPUS-MT models, in `transformers`."""
