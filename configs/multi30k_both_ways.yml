# Goes after multi30k.yml: one model for English to German and back, from the same two files.
model_dir: runs/multi30k_both_ways
data:
  special_tokens: ["<2de>", "<2en>"]
  train:
    - {source: data/multi30k/train.en, target: data/multi30k/train.de, source_prefix: "<2de> "}
    - {source: data/multi30k/train.en, target: data/multi30k/train.de, source_prefix: "<2en> ", reverse: true}
  eval: {source: data/multi30k/val.en, target: data/multi30k/val.de, source_prefix: "<2de> "}
train:
  max_steps: 12000
