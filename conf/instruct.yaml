# Teach a model to answer, from conversations or instructions with their replies.
defaults:
  - common
  - wandb
  - tuning
  - examples
  - hardware: auto
  - _self_
  - experiment: null
