# The sizes of Qwen/Qwen2.5-1.5B, for timing with random weights.
data:
  vocab_size: 151936
  max_length: 1024
model:
  type: causal_lm
  decoder_layers: 28
  hidden_size: 1536
  ffn_size: 8960
  heads: 12
  kv_heads: 2
  qkv_bias: true
train:
  batch_tokens: 16384
  label_smoothing: 0
  fp8_output_layer: true  # only with --precision fp8
