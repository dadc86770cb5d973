"""Triton's Python models, copied into every repository.

They run in Triton's own interpreter, so they need only NumPy 1 and `tokenizers`, and import each
other relatively. Only `embedded_engine` imports enginesmith.
"""
