"""TensorRT-LLM's PyTorch backend, which runs a model's original weights and builds no engine."""
