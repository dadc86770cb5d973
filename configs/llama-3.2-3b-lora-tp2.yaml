# TensorRT-LLM #2634: on two A100s, the Python runner answered well and the C++ runner gave garbage.
#
# This keeps the report's version, so `plan` warns of the LoRA modules that 0.16 splits wrongly
# across ranks, and validation blocks the release if the cpp runtime's answers are affected.
# To publish, give the adapter `merge: true`, or use 1.2.1 (see docs/tensorrt-llm.md on its python).
name: llama-3.2-3b-lora
model: unsloth/Llama-3.2-3B-Instruct
dtype: float16
tp_size: 2
toolchain: {name: tensorrt_llm, version: 0.16.0, gpu: A100-80GB}

# As in the report, less the folders, which the pipeline owns. The LoRA modules and rank are
# derived from the adapters.
build: >-
  --gpt_attention_plugin auto --gemm_plugin auto --max_num_tokens 128000 --max_batch_size 8
  --logits_dtype=float32 --gather_generation_logits --kv_cache_type=paged --lora_plugin auto

adapters:
  galileo: ss-galileo/llama-3.2-3B-lora

validate:
  runtimes: [python, cpp]  # each is judged against PEFT, never against the other
  prompts: ["is sky blue?"]
