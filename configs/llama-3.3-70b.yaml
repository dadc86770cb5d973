# A 70B chat model split over four A100s of one machine, served by Triton.
#
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
name: llama-3.3-70b
model: meta-llama/Llama-3.3-70B-Instruct
dtype: bfloat16
tp_size: 4
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}

build:
  gemm_plugin: auto
  max_batch_size: 32
  max_seq_len: 8192
  max_num_tokens: 8192

validate: {runtimes: [cpp, triton]}
