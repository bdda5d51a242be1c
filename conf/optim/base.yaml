name: ??? # muon, adamw or a class of torch.optim such as RMSprop, for the blocks' matrices; all else is always on AdamW
lr: auto # peak learning rate of the blocks' matrices; auto: by the width, the batch and the budget, for Muon or else for AdamW
embedding_lr: auto # peak learning rate of the embedding tables; auto: as optim.lr, and lower for repeated text and induction heads
head_lr: auto # peak learning rate of the output head, and of an embedding tied to it; auto: as optim.lr, and lower for repeated text
gain_lr: 0.022 # peak learning rate of norm weights and biases
share_lr: auto # peak learning rate of the convolution and skip weights of arch.extras; auto: as optim.lr
weight_decay: ??? # of the blocks' matrices, times their learning rate at each step
uniform_decay: auto # shrinks matrices, embeddings and head alike, times optim.lr at each step; auto: by the epochs, 0 for one
average: auto # the run ends with a moving average of the weights over this share of its steps; auto: 0.1 from 6 epochs on, else 0
betas: [0.8, 0.96] # AdamW's
momentum: 0.95 # Muon's, reached from 0.1 below over the first 300 steps
clip: 1.0 # the largest global gradient norm; null: no clipping
warmup_steps: 20 # the learning rates rise linearly over these
decay: linear # linear or cosine
decay_fraction: 0.7 # the last part of the run, over which the learning rates fall
final_fraction: 0.02 # of the peak learning rates, at the end
