wandb:
  mode: auto # online, offline or disabled; auto: as W&B is set, else online with a key and a route, else offline
  project: null # null: where the run has logged before, else WANDB_PROJECT, else gptpipe
  entity: null # null: where the run has logged before, else WANDB_ENTITY, else your default
  group: null # runs to show together; null: WANDB_RUN_GROUP, else a sweep's name
  tags: [] # labels to filter by; none: WANDB_TAGS
  upload: [] # beyond numbers and the model's own text: any of weights, shards, prompts (your text in the samples)
