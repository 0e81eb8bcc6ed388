"""Plain data that the other packages pass to each other."""
