"""The production toolchain: TensorRT-LLM, driven as subprocesses in its own environment."""
