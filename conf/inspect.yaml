# Show what the model will see of a corpus, or how a text is cut into tokens. It takes pretrain's keys.
defaults: [pretrain, _self_]

text: null # cut this text into tokens, in place of describing the corpus
samples: 3 # decoded windows of the training split, drawn by seed
sample_tokens: 128 # tokens in each
