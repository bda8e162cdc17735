"""The Transformer of Vaswani et al. (2017), and its variants in `transformers`: Marian and T5."""
