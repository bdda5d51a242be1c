name: ??? # the preset, as part of a derived run name
positions: rotary # learned, rotary or alibi
rotary_base: 10000 # of the rotary wavelengths
norm: rmsnorm # layernorm or rmsnorm, before each sub-layer
norm_eps: 1.0e-6 # added to the variance
activation: swiglu # gelu, relu, relu2 or swiglu
head_size: 128 # what size.heads=auto aims at, in a model that is wide enough for 4 such heads
qk_norm: true # normalise queries and keys in each head
bias: false # in linear layers and LayerNorm
dropout: 0.0 # on embeddings, attention weights and each sub-layer's output
tied_head: false # use the embedding as the output head
extras:
  token_mix: false # mix the three previous positions into each sub-layer's input
  value_embeddings: false # add token embeddings to the attention values of every other layer
  embedding_skip: false # add a learned share of the embedding to each block's input
  bigram_embeddings: false # add an embedding of the hashed (previous, current) token pair
