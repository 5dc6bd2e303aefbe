"""snapshot(), scope() and mark(). Pickles name these modules, so they must stay where they are."""
