schema: null # a JSON Schema, as a file or typed out; the text is then compact JSON that fits it
choices: [] # the text is then exactly one of these
documents: [] # a source as prepare takes it, or a list; the passages that best match a prompt are put before it
passages: 3 # the most passages for one prompt; fewer where the context has no room
passage_chars: 600 # the longest passage; documents are cut at the ends of paragraphs and sentences
data:
  text_field: text # the field or column of `documents` that holds the text
  bad_records: stop # at a malformed or oversized record: stop, or skip it
  max_document_bytes: 33554432 # a larger document is a bad record
  python_bytes: 32000000 # how much documents=builtin:python takes
