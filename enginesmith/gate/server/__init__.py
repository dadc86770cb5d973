"""Any running OpenAI-compatible server, as a runtime that the gate can judge."""
