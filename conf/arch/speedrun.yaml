# modern with extras that save tokens. transformers loads it with trust_remote_code=True.
defaults: [base, _self_]

name: speedrun
extras:
  token_mix: true
  value_embeddings: true
  embedding_skip: true
  bigram_embeddings: true
