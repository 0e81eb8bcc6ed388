"""Putting what an agent does on its trial's tape. Start with `tape`, and with `policy`, which decides on each call.

`patches` lists where aes enters other libraries, and `current` says which tape the running code belongs to. HTTP comes
through `clients` to `http`, tools through `marking` to `tools`, and other processes through `children` to `proxy`.
`guard` reports the traffic that none of them took, and `supervision` what only the `kernel` sees.
"""
