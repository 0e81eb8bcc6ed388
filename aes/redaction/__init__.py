"""Finding and hiding secrets. Start with `redactor`, through which all stored text passes."""
