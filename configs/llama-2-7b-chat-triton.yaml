# tensorrtllm_backend #434: asked for 1,024 tokens, Triton stopped near 711, because its prompt had
# no BOS. Validation asks for the same length, and counts stopping early as choosing EOS.
#
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
name: llama-2-7b-chat
model: meta-llama/Llama-2-7b-chat-hf
dtype: float16
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}

# paged_kv_cache and max_output_len are spellings of 0.9; `plan` shows what they become.
build: >-
  --remove_input_padding enable --gpt_attention_plugin float16 --context_fmha enable
  --gemm_plugin float16 --paged_kv_cache enable --max_batch_size 64 --max_output_len 2048
  --use_paged_context_fmha enable

validate:
  runtimes: [cpp, triton]
  max_new_tokens: 1024
