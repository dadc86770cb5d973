# TensorRT-LLM #2294: an engine loaded from Python but asserted in a native Executor program, most
# likely one linked to another build of the library. The executor runtime is such a program, and
# reports the libraries that it loaded. Consumers compare theirs with `enginesmith doctor DEST`.
name: tinyllama
model: TinyLlama/TinyLlama_v1_1
dtype: float16
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}

build: --gemm_plugin float16

validate:
  # executor needs g++ and TensorRT-LLM's headers on the worker; `enginesmith doctor` checks.
  runtimes: [python, cpp, executor]
