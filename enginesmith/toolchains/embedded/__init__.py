"""The `torch` toolchain: TensorRT-LLM checkpoints compiled with AOTInductor and run anywhere.

The caller's process schedules and samples, and never imports torch. Only `compiler`, `worker`
and the modules that they import do, in processes of their own.
"""
