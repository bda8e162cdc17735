"""M2M-100 and NLLB-200, which are one architecture with two tokenizers, in `transformers`."""
