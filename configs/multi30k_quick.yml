# Multi30k English-German in a quarter of multi30k.yml's steps. Fetch the corpus with scripts/fetch_multi30k.py.
# The host's time to launch a step grows with the number of weight tensors, and with biases it would hold up an H100.
model_dir: runs/multi30k_quick
data:
  source_language: en
  target_language: de
  train:
    - {source: data/multi30k/train.en, target: data/multi30k/train.de}
  eval: {source: data/multi30k/val.en, target: data/multi30k/val.de}
  vocab_size: 8000
  max_length: 64
model:
  encoder_layers: 4
  decoder_layers: 4
  hidden_size: 256
  ffn_size: 1024
  heads: 4
  bias: false
  norm_type: rms
  dropout: 0.3
  attention_dropout: 0.1
  ffn_dropout: 0.1
optimizer:
  learning_rate: 4e-3
  warmup_steps: 300
  decay: cosine
  weight_decay: 0.6
train:
  batch_tokens: 10240
  rdrop_weight: 1  # so small a corpus overfits, and this helps more than a larger batch or a wider model does
  max_steps: 2050
  log_every: 200
  eval_every: 1025
decoding:
  beam_size: 5
  length_penalty: 1.5  # at 1, its translations of val are 3% shorter than the references
