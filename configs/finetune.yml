# Settings for adapting a trained or imported model. Put your own file after this one, with
# `model_dir`, `train.init_from` and `data.train`. The architecture and the tokenizer are the base model's.
optimizer:
  learning_rate: 1e-4  # a seventh of the rate for a new model, so that the base model's knowledge survives
  warmup_steps: 50  # Adam's moments start from zero, and need a few steps to settle
  decay: inverse_sqrt
train:
  batch_tokens: 4096
  max_steps: 2000
  log_every: 50
  eval_every: 250
  save_every: 250
  keep_checkpoints: 2
  early_stopping: {patience: 3}
