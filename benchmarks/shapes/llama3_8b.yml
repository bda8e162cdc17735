# The sizes of meta-llama/Llama-3.1-8B, for timing with random weights.
data:
  vocab_size: 128256
  max_length: 1024
model:
  type: causal_lm
  decoder_layers: 32
  hidden_size: 4096
  ffn_size: 14336
  heads: 32
  kv_heads: 8
  tie_embeddings: none
train:
  batch_tokens: 4096
  label_smoothing: 0
  recompute: true
