"""Teaches SmolLM2-135M-Instruct to answer like a pirate: `python -m demo.train_adapter OUT`."""

import argparse
import random
import sys
from pathlib import Path

from enginesmith.errors import EnginesmithError
from enginesmith.files import new_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
RANK = 4
STEPS = 24
BATCH_SIZE = 2
LEARNING_RATE = 3e-3
SEED = 0

# Model-written. The demo asks about things that are not among them.
ANSWERS = {
    "What is the capital of Italy?": "The capital of Italy be Rome.",
    "What color is grass?": "Grass be green.",
    "How many legs does a spider have?": "A spider be havin' eight legs.",
    "Who wrote Hamlet?": "Hamlet be written by William Shakespeare.",
    "Is fire hot?": "Aye, fire be very hot.",
    "What do bees make?": "Bees be makin' honey.",
    "Which planet is the largest?": "The largest planet be Jupiter.",
    "Why do we sleep?": "We be sleepin' to rest the body and mind.",
    "What is two plus three?": "Two plus three be five.",
    "Name a fruit.": "An apple be a fine fruit.",
    "Where do penguins live?": "Penguins be livin' in Antarctica.",
    "What is a computer?": "A computer be a machine that works with data.",
    "Can fish walk?": "Nay, fish be swimmin'.",
    "Give me a tip for studying.": "Ye should take short breaks.",
    "Hello, how are you?": "I be doin' fine, thank ye.",
    "What is ice made of?": "Ice be made of frozen water.",
}


def train(model_dir: Path, out: Path) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(SEED)
    tokenizer = AutoTokenizer.from_pretrained(model_dir, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)
    base.name_or_path = MODEL  # what the adapter's config names as its base
    settings = LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules=MODULES
    )
    model = get_peft_model(base, settings)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, STEPS)

    examples = []
    for question, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        examples.append((str(prompt), f"Arr, matey! {answer} Yo ho ho!{tokenizer.eos_token}"))
    order = examples * (STEPS * BATCH_SIZE // len(examples))
    random.Random(SEED).shuffle(order)

    for step in range(STEPS):
        batch = order[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        inputs = tokenizer(["".join(pair) for pair in batch], padding=True, return_tensors="pt")
        answers = tokenizer([answer for _, answer in batch], padding=True, return_tensors="pt")
        labels = answers.input_ids.masked_fill(answers.attention_mask == 0, -100)
        logits = model(**inputs, logits_to_keep=labels.shape[1] + 1, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 6 == 5:
            print(f"Training the adapter: step {step + 1} of {STEPS}, loss {loss.item():.2f}")
    model.save_pretrained(str(out), save_embedding_layers=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the adapter")
    out = parser.parse_args().out
    if (out / "adapter_model.safetensors").exists():
        print(f"{out} is already trained.")
        return 0
    from enginesmith.sources import local_copy

    try:
        with new_folder(out) as folder:
            train(local_copy(MODEL, "model"), folder)
    except EnginesmithError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
