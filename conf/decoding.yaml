max_new_tokens: 256 # stop after this many tokens
min_new_tokens: 0 # the model may not end its text before this many
temperature: 0.8 # lower is more predictable; 0: always the likeliest token
top_k: null # draw from this many of the likeliest tokens; null or 0: from all
top_p: 1.0 # draw from the fewest tokens whose probabilities add up to this
repetition_penalty: 1.0 # above 1, tokens that the context holds become less likely
beams: 1 # above 1: beam search, which draws nothing and so ignores temperature, top_k, top_p and seed
length_penalty: 1.0 # beams are ranked by log-probability / length ** this
stop: [] # strings that end the text and are left out of it; \n is a new line
seed: null # the same seed gives the same text; null: a new text each time
