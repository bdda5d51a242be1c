# Move a model towards chosen replies and away from rejected ones, by DPO.
defaults:
  - common
  - wandb
  - tuning
  - examples
  - hardware: auto
  - _self_
  - experiment: null

beta: 0.1 # how strongly the model is held to the one that it started from
optim:
  auto_lora_lr: 1.5e-4
  auto_full_lr: 5.0e-6
data:
  val_fraction: 0.1
