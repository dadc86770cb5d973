from dataclasses import dataclass


@dataclass(kw_only=True)
class LoraConfig:
    lora_dir: list
    lora_target_modules: list
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None
