# An 8B chat model on one A100, served by Triton.
#
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
name: llama-3.1-8b
model: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}

build:
  gemm_plugin: auto
  max_batch_size: 64
  max_seq_len: 8192
  max_num_tokens: 8192

validate: {runtimes: [cpp, triton]}
