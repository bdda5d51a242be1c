defaults: [base, _self_]

name: llama
norm_eps: 1.0e-5
qk_norm: false
