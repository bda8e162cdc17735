# Transformer-base on WMT14 English-German. The first run downloads the corpus through TFDS.
model_dir: runs/transformer_base
data:
  source_language: en
  target_language: de
  train:
    - {tfds: wmt14_translate/de-en, split: train}
  eval: {tfds: wmt14_translate/de-en, split: validation}
  vocab_size: 32768
  max_length: 128
model:
  encoder_layers: 6
  decoder_layers: 6
  hidden_size: 512
  ffn_size: 2048
  heads: 8
  dropout: 0.1
  attention_dropout: 0.1
  ffn_dropout: 0.1
optimizer:
  learning_rate: 1e-3
  warmup_steps: 4000
train:
  batch_tokens: auto  # a small GPU accumulates micro-batches to the same update
  effective_batch_tokens: 32768
  max_steps: 100000
  average_last: 8
