"""The OpenAI-compatible endpoint in front of a running release.

Everything here works on a `backend.Backend`, which only turns token ids into token ids.
"""
