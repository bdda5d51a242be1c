template: auto # the chat template; auto: the model's own, or the plain one if it has none; plain: always that
data:
  source: builtin:python # JSON, JSONL, CSV or Parquet: a file, folder, glob or Hub data set, or a list
  fields:
    system: null # the column of the system prompt; null: system or system_prompt
    prompt: null # null: instruction, prompt, question or query
    input: null # text that follows the prompt; null: input or context
    reply: null # null: output, completion, response or answer
    messages: null # a whole conversation; null: messages, conversations or conversation
    chosen: null # the better reply of a pair; null: chosen
    rejected: null # the worse reply of a pair; null: rejected
  max_examples: null # take only this many, from the top; null: all
  validation: [] # your own validation files, in place of the hashed split
  val_fraction: 0.05 # of the examples, held out by their prompt's hash
  max_val_examples: 1000 # hold out at most this many
  bad_records: stop # at a row that cannot be understood: stop, or skip and count it
  python_bytes: 32000000 # how much code builtin:python takes its docstrings and functions from
