"""T5 and Flan-T5, in `transformers`."""
