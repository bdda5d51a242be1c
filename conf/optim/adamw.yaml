defaults: [base, _self_]

name: adamw
lr: ${by_width:0.0015,-1,${size.width}}
weight_decay: 0.1
warmup_steps: 50
