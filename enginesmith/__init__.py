"""Build, validate and publish TensorRT-LLM engines from a recipe."""
