# @package _global_
defaults: [base, _self_]

size: {name: 10m, layers: 8, width: 256, heads: 4, tokens: 2.0e+8}
tokenizer: {vocab_size: 8192}
train: {context: 256}
