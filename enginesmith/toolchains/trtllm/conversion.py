"""Checkpoints from TensorRT-LLM's own converter: quantized, or of other architectures."""

import json
import logging
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from enginesmith.errors import StageError
from enginesmith.files import read_json, write_json
from enginesmith.model.attention import context_length, rope_type
from enginesmith.model.spec import ModelSpec
from enginesmith.processes import run_process
from enginesmith.toolchains.estimates import conversion_timeout
from enginesmith.toolchains.interface import ConvertJob
from enginesmith.toolchains.trtllm.environment import SCRIPTS, activated
from enginesmith.toolchains.trtllm.explanations import explain, last_lines
from enginesmith.toolchains.trtllm.staging import stage_model

log = logging.getLogger(__name__)

_ALGORITHMS = {
    "int8_weight_only": "W8A16",
    "int4_weight_only": "W4A16",
    "int4_awq": "W4A16_AWQ",
    "fp8": "FP8",
}
_CALIBRATION_SAMPLES = 512
_RENORMALIZE = 1  # upstream's MoeConfig.ExpertScaleNormalizationMode


def convert_model(job: ConvertJob, python: Path) -> None:
    """Run the converter of the TensorRT-LLM in `python`, and check what it wrote."""
    request = job.request
    # Relative names, because upstream guesses the model and the dataset from words in a path.
    folder = "starcoder" if request.model.architecture == "GPTBigCodeForCausalLM" else "model"
    stage_model(job.model_dir, job.scratch / folder, request.model)
    order: dict[str, Any] = {
        "model_dir": folder,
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
    _finish_checkpoint(job, read_json(job.scratch / folder / "config.json"), order["quantization"])


def _stage_calibration(job: ConvertJob) -> dict[str, Any]:
    if not job.calibration_prompts:
        return {}
    prompts = job.calibration_prompts[:_CALIBRATION_SAMPLES]
    (job.scratch / "calibration").mkdir()
    # Qwen's and GPT's own calibration ignores calib_batches and reads 512 rows. It keeps only
    # the largest values, so repeated prompts change nothing.
    repeated = islice(cycle(prompts), _CALIBRATION_SAMPLES)
    rows = "".join(json.dumps({"text": prompt}) + "\n" for prompt in repeated)
    (job.scratch / "calibration" / "train.jsonl").write_text(rows)
    return {"calib_dataset": "calibration", "calib_batches": len(prompts)}


def _finish_checkpoint(
    job: ConvertJob, source: dict[str, Any], quantization: dict[str, Any] | None
) -> None:
    """Refuse a checkpoint that differs from the model's config, `source`, and complete it."""
    request, model = job.request, job.request.model
    ranks = range(request.tp_size * request.pp_size)
    for name in ["config.json", *(f"rank{rank}.safetensors" for rank in ranks)]:
        if not (job.out / name).is_file() or not (job.out / name).stat().st_size:
            raise StageError(f"TensorRT-LLM's converter reported success but wrote no {name}.")
    config = read_json(job.out / "config.json")
    expected: dict[str, tuple[Any, Any]] = {"dtype": (request.dtype, config.get("dtype"))}
    if quantization:
        written = config.get("quantization", {})
        for field in ("quant_algo", "kv_cache_quant_algo"):
            expected[field] = (quantization[field], written.get(field))
    if model.family or (source.get("rope_theta") and "rotary_base" in config):
        expected["rope_theta"] = (model.rope_base, config.get("rotary_base"))
    if rope_type(model.rope_scaling) not in ("longrope", "su"):  # which are stored under other keys
        scalings = model.rope_scaling or {}, config.get("rotary_scaling") or {}
        expected["rope_scaling factor"] = (scalings[0].get("factor"), scalings[1].get("factor"))
    for field, (wanted, found) in expected.items():
        if wanted != found:
            raise StageError(
                f"TensorRT-LLM's converter wrote {field} {found}, not {wanted}, so the engine "
                "would answer wrongly. Try a later version."
            )
    write_json(job.out / "config.json", config | _omitted_settings(model, source, config))


def _omitted_settings(
    model: ModelSpec, source: dict[str, Any], config: dict[str, Any]
) -> dict[str, Any]:
    """Return what the converter leaves out of the config, though answers depend on it."""
    settings: dict[str, Any] = {}
    if model.sliding_window:  # the builder carries both keys along, for the runtimes to be told
        settings["sliding_window"] = model.sliding_window
    elif model.layer_windows:
        settings["layer_windows"] = model.layer_windows
    if rope_type(model.rope_scaling) == "yarn":  # this sizes the engine's table of angles
        settings["max_position_embeddings"] = context_length(
            model.max_positions, model.rope_scaling
        )
    if source.get("norm_topk_prob") and model.architecture.startswith("Qwen"):
        settings["moe"] = config["moe"] | {"normalization_mode": _RENORMALIZE}
    return settings
