# @package _global_
defaults: [base, _self_]

size: {name: 1b, layers: 20, width: 2048, kv_heads: 4, tokens: 2.0e+10}
