# Settings for adapting a large model with LoRA, which trains a few small matrices and freezes the rest. Put your own
# file after this one, with `model_dir`, `train.init_from` and `data.train`.
optimizer:
  learning_rate: 1e-3  # ten times finetune.yml's, since an adapter starts at zero and has few ways to move
  warmup_steps: 50
  decay: inverse_sqrt
train:
  lora: {rank: 8, alpha: 16}
  batch_tokens: auto  # the largest that the GPU has room for
  effective_batch_tokens: 4096
  max_steps: 2000
  log_every: 50
  eval_every: 250
  save_every: 250
  keep_checkpoints: 2
  early_stopping: {patience: 3}
