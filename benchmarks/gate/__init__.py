"""The gate's record on SmolLM2-135M-Instruct: `python -m benchmarks.gate`."""
