# Train a GPT on a corpus, preparing what is missing. The same command again resumes.
defaults:
  - common
  - wandb
  - data: python
  - tokenizer: bpe
  - arch: modern
  - optim: muon
  - hardware: auto
  - _self_
  - size: tiny # for the built-in demo; with your own text or train.hours it is auto
  - experiment: null

name: null # of the run; null: derived from everything that affects learning
seed: 0 # of the initial weights, the order of the data and dropout
from: null # NAME@STEP: branch from that checkpoint, with its run's config
existing: refuse # a run of this name goes on if nothing differs; resume: also if the code does; restart: move it aside
callbacks: [] # your own Lightning callbacks, each as FILE.py:CLASS
tasks: [] # score these at each validation: lm-eval's names, or your own files, as in evaluate
shots: null # worked examples before each question of a task; null: the task's own number, mostly 0
limit: null # score only this many rows of each task; null: all
train:
  hours: null # of wall time, by when the run ends with its decay complete; null: the clock plays no part
  epochs: null # passes over the corpus, in place of train.tokens; fractions work
  tokens: auto # in all; auto: by train.epochs or train.hours, else size.tokens or the default budget of size=auto
  max_repeats: auto # the most epochs, unless you set them or the tokens; auto: 32, or 4 for a preset without train.hours
  dropout: auto # on the embeddings and each sub-layer's output, which keeps attention's fast kernel; auto: by the epochs
  induction_heads: auto # start from weights that already copy from the context; auto: in runs of up to 10M tokens, if the model has room
  batch_tokens: auto # in each optimizer step, over all ranks; auto: grows with train.tokens
  context: ??? # tokens in a row
  skip_batches: 0 # in a branch, leave out this many batches, to step round a loss spike
  micro_batch: auto # rows in one forward pass; auto: what fits in memory
  val_steps: auto # validate this often; auto: ten times in a run
  val_tokens: auto # of each source's validation split; auto: 1/200 of train.tokens, from 65k to 4M
  patience: 0.25 # end a run that overfits, once this share of its steps has passed since the best; null: never
  checkpoint_steps: null # save this often; null: by the clock alone
  checkpoint_minutes: 15 # save this often; null: by steps alone
  keep_checkpoints: 3 # the newest few; older ones are thinned, and the last before the decay stays
  keep_steps: null # checkpoints that are never deleted: N for every Nth step, or log for steps 1, 2, 4, 8 and so on
