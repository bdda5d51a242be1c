# The default. It loads in transformers as Qwen3.
defaults: [base, _self_]

name: modern
