# The sizes of facebook/nllb-200-3.3B, for timing with random weights.
data:
  vocab_size: 256206
  max_length: 128
model:
  encoder_layers: 24
  decoder_layers: 24
  hidden_size: 2048
  ffn_size: 8192
  heads: 16
  positions: m2m_100
  ffn_dropout: 0
