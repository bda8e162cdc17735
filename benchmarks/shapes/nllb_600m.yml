# The sizes of facebook/nllb-200-distilled-600M, for timing with random weights.
data:
  vocab_size: 256206
  max_length: 32
model:
  encoder_layers: 12
  decoder_layers: 12
  hidden_size: 1024
  ffn_size: 4096
  heads: 16
  positions: m2m_100
  ffn_dropout: 0
train:
  batch_tokens: 8192
  label_smoothing: 0
  fp8_output_layer: true  # only with --precision fp8
