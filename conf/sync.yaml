# Send runs to W&B from a machine with a network. Each becomes one history, however often it was requeued.
defaults:
  - runs
  - wandb
  - _self_

dry_run: false # say what would be sent, and stop
