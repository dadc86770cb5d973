"""`tune`: variants of one recipe go through the pipeline unpublished, and one of them is chosen."""
