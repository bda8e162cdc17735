# A small Transformer on a GENERATED corpus: English to German numbers, dates and times.
# It needs no download and no GPU. It shows that tfmp works, and nothing about real text.
model_dir: runs/demo
data:
  source_language: en
  target_language: de
  train:
    - {generated: demo, split: train}
  eval: {generated: demo, split: validation}
  vocab_size: 656  # 256 of them are single bytes
  max_length: 32
model:
  encoder_layers: 2
  decoder_layers: 2
  hidden_size: 64
  ffn_size: 256
  heads: 4
  dropout: 0
  attention_dropout: 0
  ffn_dropout: 0
optimizer:
  learning_rate: 5e-3
  warmup_steps: 100
  decay: cosine
train:
  batch_tokens: 1024
  max_steps: 800
  log_every: 100
  eval_every: 400
  save_every: 400
