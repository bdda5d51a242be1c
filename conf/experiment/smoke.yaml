# @package _global_
# A run of a few seconds, to check a set-up before spending hours on it.
size: {layers: 2, width: 64, tokens: 1.0e+5}
train: {context: 64}
