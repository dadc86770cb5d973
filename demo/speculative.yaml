# Speculative decoding on a CPU: enginesmith build demo/speculative.yaml
name: smollm2-360m-speculative
model: HuggingFaceTB/SmolLM2-360M-Instruct
dtype: float16
build:
  max_batch_size: 4
  max_seq_len: 256
draft:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  tokens: 4
validate:
  runtimes: [cpp, triton]
