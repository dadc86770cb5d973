"""The stages of the pipeline, one to a file. `pipeline/chain.py` lists those of a plan."""
