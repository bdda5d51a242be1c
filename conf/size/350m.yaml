# @package _global_
defaults: [base, _self_]

size: {name: 350m, layers: 24, width: 1024, tokens: 7.0e+9}
