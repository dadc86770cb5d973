"""Writes a checkpoint with TensorRT-LLM's own converter. Usage: convert.py JOB.json"""

import json
import sys
from pathlib import Path
from typing import Any


def convert(job: dict[str, Any]) -> None:
    from tensorrt_llm import AutoModelForCausalLM, Mapping
    from tensorrt_llm.models.modeling_utils import QuantConfig
    from tensorrt_llm.quantization import QuantAlgo

    world_size = job["tp_size"] * job["pp_size"]

    def options(rank: int) -> dict[str, Any]:
        quantization = dict(job["quantization"] or {})
        for field in ("quant_algo", "kv_cache_quant_algo"):
            if quantization.get(field):
                quantization[field] = QuantAlgo[quantization[field]]
        mapping = Mapping(
            world_size=world_size, rank=rank, tp_size=job["tp_size"], pp_size=job["pp_size"]
        )
        return {
            "dtype": job["dtype"],
            "mapping": mapping,
            "quant_config": QuantConfig(**quantization),
        }

    if job["calibration"] is not None:
        model_class = AutoModelForCausalLM.get_trtllm_model_class(job["model_dir"])
        model_class.quantize(job["model_dir"], job["out"], **options(0), **job["calibration"])
        return
    for rank in range(world_size):
        model = AutoModelForCausalLM.from_hugging_face(job["model_dir"], **options(rank))
        model.save_checkpoint(job["out"], save_config=rank == 0)
        del model  # before the next rank is loaded


if __name__ == "__main__":
    convert(json.loads(Path(sys.argv[1]).read_text()))
