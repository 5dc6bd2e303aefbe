"""Built shims: their names, where they are kept, and which may be loaded. It needs no torch."""
