# TensorRT-LLM #1552: gptManagerBenchmark with eight LoRA task ids failed with "task 0 not found in
# cache", because nobody sent the weights. The benchmark stage lays them out for every task id.
name: vicuna-7b-multi-lora
model: lmsys/vicuna-7b-v1.5
dtype: float16
tp_size: 2
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}

# The report's flags, with one correction: it listed attn_qkv, a fused module that cannot take this
# adapter's separate q, k and v. `plan` refuses that, so this lists attn_q, attn_k and attn_v.
build: >-
  --max_batch_size 16 --max_input_len 1024 --max_output_len 1024 --gpt_attention_plugin float16
  --paged_kv_cache enable --remove_input_padding enable --gemm_plugin float16 --lora_plugin float16
  --use_paged_context_fmha enable --use_custom_all_reduce disable
  --lora_target_modules attn_q attn_k attn_v attn_dense mlp_h_to_4h mlp_gate mlp_4h_to_h

adapters:
  chinese: FlagAlpha/Llama2-Chinese-7b-Chat-LoRA

validate:
  runtimes: [cpp]  # what the benchmark runs; 1.2's python runner may not split adapters across ranks

benchmark:
  task_ids: 8
  requests: 256
  input_mean: 256
  output_mean: 128
