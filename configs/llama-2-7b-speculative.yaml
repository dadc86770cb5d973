# tensorrtllm_backend #445: with a draft model, Triton repeated the prompt and run.py did not.
# Triton's prompt had no BOS, and was tokenized with the draft's tokenizer. Here the repository is
# generated from the target's tokenizer, and its prompt ids are compared with the reference's.
#
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
name: llama-2-7b-speculative
model: meta-llama/Llama-2-7b-hf
dtype: float16
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}

# max_output_len becomes max_seq_len 5048, which `plan` notes is past the model's context of 4096.
# `draft` adds the speculative_decoding_mode that versions since 0.10 need.
build: >-
  --gemm_plugin float16 --max_batch_size 64 --max_input_len 3000 --max_output_len 2048
  --max_draft_len 10 --use_paged_context_fmha enable

# Ask Triton's tensorrt_llm_bls model to speculate; `ensemble` never does.
draft:
  model: JackFram/llama-68m
  tokens: 10
  # The target's lengths, so that the draft takes every request that the target does.
  build: --gemm_plugin float16 --max_input_len 3000 --max_output_len 2048

validate:
  runtimes: [cpp, triton]
