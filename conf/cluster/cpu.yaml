# No GPUs, and few cores: to try the chain out.
defaults: [base, _self_]

gpus_per_node: 0
cpus_per_task: 2
cpu_cores: 2
prepare_parts: 1
