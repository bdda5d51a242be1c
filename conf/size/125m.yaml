# @package _global_
defaults: [base, _self_]

size: {name: 125m, layers: 12, width: 768, tokens: 2.5e+9}
train: {context: 1024}
