"""Bringing a release from the store to a folder on this machine."""
