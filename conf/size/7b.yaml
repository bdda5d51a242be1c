# @package _global_
defaults: [base, _self_]

size: {name: 7b, layers: 32, width: 4096, tokens: 1.4e+11}
train: {context: 4096}
