"""A JSON schema's `pattern`, as JavaScript and Python write it, in the smaller syntax that llguidance follows."""
