"""Finding and hiding secrets. Start with `redactor`, through which all stored text passes.

`secrets` decides which values are credentials, and `shapes` knows them by their form. `aes.history.redaction` applies
all this to results stored earlier.
"""
