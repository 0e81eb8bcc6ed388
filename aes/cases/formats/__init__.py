"""Other tools' case files, each translated into aes's own. `suite.shapes` tells them apart."""
