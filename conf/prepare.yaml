# Turn raw text into a tokenizer and token shards. It takes pretrain's keys, and makes what pretrain then reuses.
defaults: [pretrain, _self_]

fetch: false # only get what is needed from the Hub, so that later calls work without a network
part: null # tokenize only this share of the input, from 0, as one task of a SLURM array; null: do and finish everything
parts: 1 # the number of such shares
