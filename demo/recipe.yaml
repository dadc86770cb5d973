# What `make demo` builds, after training the adapter.
name: smollm2-demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float16
tp_size: 3  # it has 9 attention heads and 3 KV heads

adapters:
  pirate: ../.demo/pirate

validate:
  runtimes: [python, cpp, triton, openai]
