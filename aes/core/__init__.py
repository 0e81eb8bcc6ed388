"""The types that pass between packages, and helpers for text, files, imports, processes and threads."""
