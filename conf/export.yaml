# Write a model as GGUF, for llama.cpp and Ollama, or as a bf16 Hugging Face folder.
defaults:
  - common
  - _self_

model: ??? # a run's name, NAME@STEP for one of its checkpoints, a model folder or a Hub id
out: null # a .gguf file, or a folder; null: in exports/ under root
format: gguf # gguf, or hf for a Hugging Face folder
bits: 16 # of a GGUF's matrices: 16 (F16) or 8 (Q8_0)
overwrite: false # replace a GGUF and its Modelfile; a folder is never replaced
