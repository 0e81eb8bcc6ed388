"""The types that pass between packages, and helpers for text, files, imports and threads."""
