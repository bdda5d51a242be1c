# Raise the reward of a model's own replies, by GRPO against a reward model or your Python function.
defaults:
  - common
  - wandb
  - tuning
  - examples
  - hardware: auto
  - _self_
  - experiment: null

reward_model: null # a run of gptpipe reward, a folder or a Hub id
reward_function: null # FILE.py:NAME; with a reward model too, the two rewards are added
kl: 0.04 # the weight of the penalty for leaving the starting model
clip: 0.2 # within a round, a token gains nothing from a change of its probability beyond this share
rollout:
  prompts: 8 # in each round, over all ranks
  replies: 8 # to each prompt; each is compared with the others
  updates: 1 # optimizer steps on each round's replies
  max_new_tokens: auto # of a reply; auto: 256, or half the context
  temperature: 1.0 # of the sampling
  batch: 64 # replies that a device samples at once; the result does not depend on it
optim:
  auto_lora_lr: 3.0e-4
  auto_full_lr: 1.0e-5
train:
  tokens: auto # not for this stage: use train.epochs or data.max_examples
  batch_tokens: auto # not for this stage: use rollout.prompts and rollout.replies
data:
  val_fraction: 0.1
  max_val_examples: 128
