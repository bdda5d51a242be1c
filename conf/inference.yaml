model: ??? # a run's name, NAME@STEP for one of its checkpoints, a model folder or a Hub id
hardware:
  accelerator: auto # cpu or cuda; auto: cuda where there is a GPU
  precision: auto # bf16 or fp32; auto: bf16 on a GPU that has it
  compile: auto # torch.compile; auto: where the run is long enough to repay it
