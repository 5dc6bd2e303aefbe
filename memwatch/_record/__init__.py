"""The stored formats, which are all that jobs and readers share. Never imports torch."""
