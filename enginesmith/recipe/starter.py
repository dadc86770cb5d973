"""The commented recipe that `init` writes."""

import json
import re

_WORDS = ("null", "true", "false")
_TEMPLATE = """\
# Check it with `enginesmith plan FILE`, then run `enginesmith build FILE`.
name: {name}
model: {model}  # a Hub id, an s3:// prefix, or a folder relative to this file
# revision: main

dtype: auto  # the model's own; or float16, bfloat16, float32
tp_size: 1
pp_size: 1

# torch runs anywhere. For production, use instead:
# toolchain: {{name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}}
toolchain: {{name: torch}}

build:  # trtllm-build's own names, or your whole command after `build: |`
  # max_batch_size: 8
  # max_seq_len: 4096

adapters:
  # support: ./adapters/support
  # tone: {{source: ./adapters/tone, merge: true}}

# draft: {{model: ./draft, tokens: 4}}  # speculative decoding

validate:
  runtimes: [python, cpp]  # add triton for a release that is ready to serve
  # prompts: ["is sky blue?"]
"""


def name_for(model: str) -> str:
    last = model.rstrip("/").rpartition("/")[2].lower()
    return re.sub(r"[^a-z0-9._]+", "-", last).strip("-._")[:100] or "model"


def starter_recipe(model: str, name: str) -> str:
    plain = re.fullmatch(r"[\w./][\w./:-]*[\w/]", model) and "/" in model
    quoted = model if plain else json.dumps(model, ensure_ascii=False)
    return _TEMPLATE.format(name=json.dumps(name) if name in _WORDS else name, model=quoted)
