"""From files to cases. Start with `load`.

`shapes` tells a file's format, and that format's reader (`native`, `python`, or one of `formats`) gives drafts.
`examples` and `pairs` multiply a draft, and `load` then checks each as a `Case`.
"""
