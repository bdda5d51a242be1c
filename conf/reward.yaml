# Train a reward model, which scores chosen replies above rejected ones.
defaults:
  - common
  - wandb
  - tuning
  - examples
  - hardware: auto
  - _self_
  - experiment: null

samples: 3 # held-out pairs that are shown with their scores
optim:
  auto_lora_lr: 3.0e-4
  auto_full_lr: 3.0e-5
data:
  val_fraction: 0.1
