"""trtllm-serve, which runs a release without an engine behind the same OpenAI front."""
