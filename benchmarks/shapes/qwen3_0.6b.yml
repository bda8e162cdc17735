# The sizes of Qwen/Qwen3-0.6B, for timing with random weights.
data:
  vocab_size: 151936
  max_length: 256
model:
  type: causal_lm
  decoder_layers: 28
  hidden_size: 1024
  ffn_size: 3072
  heads: 16
  kv_heads: 8
  head_size: 128
  qk_norm: true
train:
  batch_tokens: 16384
  label_smoothing: 0
  fp8_output_layer: true  # only with --precision fp8
