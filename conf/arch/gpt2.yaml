defaults: [base, _self_]

name: gpt2
positions: learned
norm: layernorm
norm_eps: 1.0e-5
activation: gelu
head_size: 64
qk_norm: false
bias: true
tied_head: true
