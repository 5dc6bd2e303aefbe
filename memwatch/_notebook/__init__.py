"""`%load_ext memwatch`."""
