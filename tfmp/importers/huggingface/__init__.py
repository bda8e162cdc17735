"""Reads a model that `transformers` saved. No code from the model is run."""
