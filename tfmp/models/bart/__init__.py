"""BART and mBART-50, in `transformers`."""
