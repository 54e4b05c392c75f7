"""Reading other systems' logs. `reader.read_logs` is the entry point.

A file becomes clean text (`source`) and then lines or records (`shapes`). The rules of the files in
`formats/` turn those into entries with fields of text (`matcher`), which `entries` gives types.
Entries that describe one request become one submission (`pairs`, `duplicates`, `calls`), and
`identity` names its job. A new format needs only a file in `formats/`.
"""
