# Continue a prompt, or each prompt in a file.
defaults:
  - common
  - inference
  - decoding
  - request
  - _self_

prompt: "" # the text to continue; empty: the model begins a document
prompts: null # a file of prompts: a line each in a text file, or the field `prompt` of JSONL, JSON, CSV or Parquet rows
batch_size: 32 # prompts of that file to continue at once; the texts do not depend on it
examples: null # a file of rows with `prompt` and `completion` (or `question` and `answer`) to show before each prompt
shots: null # how many of those examples, from the top; null: all
