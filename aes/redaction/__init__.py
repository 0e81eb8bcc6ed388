"""Finding and hiding secrets. Start with `redactor`, through which all stored text passes.

`secrets` decides which values are credentials. `aes.history.redaction` applies both to results stored earlier.
"""
