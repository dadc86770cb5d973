"""What this machine can build and run, and whether a fetched release will load on it."""
