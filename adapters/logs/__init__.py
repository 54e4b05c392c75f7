"""Reading other systems' logs. `reader.read_logs` is the entry point, and each folder is a stage.

A *line* is a line of text, and a *record* is a JSON object, a table's row or a line of logfmt.
An *entry* is what a format's rule makes of either. A *submission* is one request, joined from its
entries. A *message* is a line or record that no format took. A new format needs only a file in
`formats/`.
"""
