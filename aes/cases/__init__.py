"""Loads cases from files. Start with `load`.

`load` tells a file's format, and that format's reader (`native`, `python`, or one in `formats`) gives `draft`s. Rows
of `examples` and personas multiply a draft, and `load` then checks each as a `Case`. `scoring` holds the pass rule
of given/when/then files, and `schema` describes native files to editors.
"""
