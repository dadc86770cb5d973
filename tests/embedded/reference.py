"""What transformers and PEFT make of a runtime's tokens."""

import random

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

# The worst regret of a healthy engine on the test models. Faults give 0.1 or more.
NOISE = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.15}


def load_reference(model_dir, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter) if adapter else model


def logits_for(reference, prompt, output):
    with torch.no_grad():
        return reference(input_ids=torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 :]


def regret(reference, prompt, output):
    """The most that any token of `output` falls short of the reference's best logit."""
    logits = logits_for(reference, prompt, output)[:-1]
    return float((logits.max(-1).values - logits[range(len(output)), list(output)]).max())


def prompt_of(length, seed=0):
    return tuple(random.Random(f"{length} {seed}").choices(range(4, 96), k=length))
