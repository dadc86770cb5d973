"""Checkpoints from TensorRT-LLM's own converter: quantized, or of other architectures."""

import json
import logging
from pathlib import Path
from typing import Any

from enginesmith.errors import StageError
from enginesmith.files import read_json, write_json
from enginesmith.model.attention import older_rope_keys
from enginesmith.model.fields import Fields
from enginesmith.model.spec import ModelSpec
from enginesmith.processes import run_process
from enginesmith.toolchains.estimates import conversion_timeout
from enginesmith.toolchains.interface import ConvertJob
from enginesmith.toolchains.trtllm.environment import SCRIPTS, activated
from enginesmith.toolchains.trtllm.explanations import explain, last_lines

log = logging.getLogger(__name__)

_ALGORITHMS = {
    "int8_weight_only": "W8A16",
    "int4_weight_only": "W4A16",
    "int4_awq": "W4A16_AWQ",
    "fp8": "FP8",
}
_CALIBRATION_SAMPLES = 512


def convert_model(job: ConvertJob, python: Path) -> None:
    request = job.request
    # Relative names, because upstream guesses the model and the dataset from words in a path.
    _stage_model(job.model_dir, job.scratch / "model", request.model)
    order: dict[str, Any] = {
        "model_dir": "model",
        "out": str(job.out.absolute()),
        "dtype": request.dtype,
        "tp_size": request.tp_size,
        "pp_size": request.pp_size,
        "quantization": None,
        "calibration": None,
    }
    env = activated(python)
    if quantization := request.quantization:
        order["quantization"] = {
            "quant_algo": _ALGORITHMS[quantization.method],
            "kv_cache_quant_algo": quantization.kv_cache and quantization.kv_cache.upper(),
            "group_size": quantization.group_size,
        }
        if quantization.calibrates:
            order["calibration"] = _stage_calibration(job)
            if not job.calibration_prompts:
                del env["HF_HUB_OFFLINE"]
    write_json(job.scratch / "convert.json", order)
    outcome = run_process(
        [python, SCRIPTS / "convert.py", "convert.json"],
        job.scratch / "convert.log",
        timeout_seconds=conversion_timeout(request),
        env=env,
        cwd=job.scratch,
        on_line=lambda line: log.info("%s", line),
    )
    if outcome.failure:
        reason = explain("TensorRT-LLM's converter", outcome)
        raise StageError(f"{reason}\n{last_lines(outcome.log_tail, 15)}")
    _finish_checkpoint(job, (order["quantization"] or {}).get("quant_algo"))


def _stage_model(source: Path, folder: Path, model: ModelSpec) -> None:
    """Upstream trusts a repository's code, so it gets a view of the model that names none."""
    folder.mkdir(parents=True)
    for path in source.iterdir():
        if path.name in ("config.json", "tokenizer_config.json"):
            config = read_json(path)
            config.pop("auto_map", None)
            # The transformers that TensorRT-LLM pins would silently miss these newer spellings.
            if config.get("rope_parameters") and model.family:
                config |= {"rope_theta": model.rope_base, "rope_scaling": model.rope_scaling}
            else:
                config |= older_rope_keys(Fields(config, f"The model's {path.name}"))
            config.pop("rope_parameters", None)
            if "dtype" in config:
                config["torch_dtype"] = config.pop("dtype")
            write_json(folder / path.name, config)
        elif path.is_file() and path.suffix != ".py":
            (folder / path.name).symlink_to(path.resolve())


def _stage_calibration(job: ConvertJob) -> dict[str, Any]:
    if not job.calibration_prompts:
        return {}
    prompts = job.calibration_prompts[:_CALIBRATION_SAMPLES]
    (job.scratch / "calibration").mkdir()
    rows = "".join(json.dumps({"text": prompt}) + "\n" for prompt in prompts)
    (job.scratch / "calibration" / "train.jsonl").write_text(rows)
    return {"calib_dataset": "calibration", "calib_batches": len(prompts)}


def _finish_checkpoint(job: ConvertJob, algorithm: str | None) -> None:
    request, model = job.request, job.request.model
    ranks = range(request.tp_size * request.pp_size)
    for name in ["config.json", *(f"rank{rank}.safetensors" for rank in ranks)]:
        if not (job.out / name).is_file() or not (job.out / name).stat().st_size:
            raise StageError(f"TensorRT-LLM's converter reported success but wrote no {name}.")
    config = read_json(job.out / "config.json")
    expected: dict[str, tuple[Any, Any]] = {"dtype": (request.dtype, config.get("dtype"))}
    if algorithm:
        expected["quantization"] = (algorithm, config.get("quantization", {}).get("quant_algo"))
    stated = read_json(job.scratch / "model" / "config.json").get("rope_theta")
    if model.family or (stated and "rotary_base" in config):
        expected["rope_theta"] = (model.rope_base, config.get("rotary_base"))
    if model.family:
        factors = [
            (s or {}).get("factor") for s in (model.rope_scaling, config.get("rotary_scaling"))
        ]
        expected["rope_scaling factor"] = (factors[0], factors[1])
    for field, (wanted, found) in expected.items():
        if wanted != found:
            raise StageError(
                f"TensorRT-LLM's converter wrote {field} {found}, not {wanted}, so the engine "
                "would answer wrongly. Try a later version."
            )
    if model.sliding_window:  # upstream drops it, and the runtimes must be told
        write_json(job.out / "config.json", config | {"sliding_window": model.sliding_window})
