# Create a W&B workspace with panels for what gptpipe logs.
defaults:
  - common
  - _self_

title: gptpipe # of the saved view
dry_run: false # list the panels, and stop
wandb:
  project: null # null: WANDB_PROJECT, else gptpipe
  entity: null # null: WANDB_ENTITY, else your default
