"""The original model in transformers and PEFT, which scores the tokens that a runtime chose."""
