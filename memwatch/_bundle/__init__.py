"""Watching jobs whose environments do not have memwatch: the hook on PYTHONPATH, and the bundle."""
