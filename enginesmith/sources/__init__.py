"""Where models and adapters come from: a folder, an S3 prefix or the Hugging Face Hub."""

from enginesmith.sources.copies import local_copy, source_warnings

__all__ = ["local_copy", "source_warnings"]
