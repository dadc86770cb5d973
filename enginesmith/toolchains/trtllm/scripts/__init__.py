"""Run in TensorRT-LLM's environment, on Python 3.10. They import nothing of enginesmith."""
