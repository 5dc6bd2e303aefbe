"""A profile as users get it, and the files that it is saved as. Never imports torch."""
