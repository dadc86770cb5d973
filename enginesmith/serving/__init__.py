"""Triton: the model repository, its server, and the runtime that validates it."""
