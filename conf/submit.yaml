# Queue stages as a chain of SLURM jobs: gptpipe submit prepare,pretrain,evaluate cluster=NAME, then the stages' keys.
defaults:
  - common
  - cluster: gpu
  - _self_

dry_run: false # print the plan and the batch scripts, and stop before inputs are looked for
