# One GPU in the site's default partition.
defaults: [base, _self_]

gpus_per_node: 1
