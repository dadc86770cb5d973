# A chat model on two A100s, with a LoRA adapter that each request can ask for by name.
name: llama-3.2-3b-support
model: unsloth/Llama-3.2-3B-Instruct
dtype: float16
tp_size: 2
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}
build: --gemm_plugin auto --max_batch_size 8 --max_seq_len 4096

# Replace this with your own adapter: a Hub id, an s3:// prefix or a folder.
adapters: {support: ss-galileo/llama-3.2-3B-lora}

# List the runtimes that you serve with.
validate: {runtimes: [cpp, triton]}
