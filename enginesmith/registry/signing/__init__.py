"""Signatures of releases, in the OpenSSF model-signing format."""
