# @package _global_
# Do learned, rotary or ALiBi positions learn best? Three seeds of each tell a difference from noise.
hydra:
  sweeper:
    params:
      arch.positions: rotary,learned,alibi
      seed: 0,1,2
