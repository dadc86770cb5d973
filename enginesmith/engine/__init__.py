"""What an engine folder is, its limits, and the interface of the runtimes that run it."""
