# @package _global_
size:
  name: ??? # the preset, as part of a derived run name
  layers: ??? # blocks
  width: ??? # of the residual stream
  heads: auto # attention heads; auto: by arch.head_size, but a narrow model gets up to 4 heads of at least 32
  kv_heads: auto # fewer than size.heads is grouped-query attention, 1 is multi-query; auto: size.heads
  mlp_width: auto # auto: 4 x width, or 8/3 x width for SwiGLU
  tokens: ??? # the budget that suits this size, about 20 tokens for each parameter
tokenizer:
  vocab_size: 32768
train:
  context: 2048
