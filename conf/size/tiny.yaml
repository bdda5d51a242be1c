# @package _global_
# A few minutes on two CPU cores.
defaults: [base, _self_]

size: {name: tiny, layers: 4, width: 128, tokens: 1.5e+6}
tokenizer: {vocab_size: 4096}
train: {context: 256}
