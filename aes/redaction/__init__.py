"""Finding and hiding secrets. Start with `redactor`, through which all stored text passes.

`secrets` decides which values are credentials, and `patterns` finds where a `redact` pattern matches.
"""
