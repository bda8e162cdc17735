# Transformer-big on WMT14 English-German. The first run downloads the corpus through TFDS.
model_dir: runs/transformer_big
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
  hidden_size: 1024
  ffn_size: 4096
  heads: 16
  dropout: 0.1
  attention_dropout: 0.1
  ffn_dropout: 0.1
optimizer:
  learning_rate: 7e-4
  warmup_steps: 4000
train:
  batch_tokens: auto  # a small GPU accumulates micro-batches to the same update
  effective_batch_tokens: 32768
  max_steps: 300000
  average_last: 8
  fp8_output_layer: true  # only with --precision fp8
