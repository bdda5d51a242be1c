wandb:
  mode: auto # online, offline or disabled; auto: WANDB_MODE, else online with a key and a route, else offline
  project: null # null: WANDB_PROJECT, else gptpipe
  entity: null # null: WANDB_ENTITY, else your default
  group: null # runs to show together
  tags: [] # labels to filter by
