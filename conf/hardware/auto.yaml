accelerator: auto # cpu or cuda; auto: cuda where there is a GPU
devices: auto # per node; auto: every visible GPU, or one CPU process
nodes: auto # auto: what srun or torchrun started
strategy: auto # ddp, fsdp, or hsdp (sharded inside a node, replicated across nodes); auto: by memory
precision: auto # bf16 or fp32; auto: bf16 on a GPU that has it
compile: auto # torch.compile, block by block; auto: where the run is long enough to repay it
activation_checkpointing: auto # recompute blocks in the backward pass; auto: only if one row would not fit
timeout_minutes: 20 # a rank that makes no progress for this long ends the job
