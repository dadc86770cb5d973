"""Runtimes and helpers for the gate's tests."""

import json
from dataclasses import replace
from functools import partial

from enginesmith.engine.runtime import Answer, Bundle, Recording, Runtime
from enginesmith.gate.run import GateJob, run_gate
from enginesmith.gate.settings import GateSettings
from enginesmith.toolchains.embedded.config import FORMAT_VERSION
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from tests.drills.faults import Faulty
from tests.support.engines import build_bundle

SMALL = {"max_new_tokens": 16, "long_prompt_tokens": 96, "long_generation_tokens": 24}


def eager(name="python", edit=None, **traits):
    """Stands for any runtime, so that these tests compile nothing."""
    return Edited(EmbeddedRuntime(name, compiled=False), edit, **traits)


def faulty(fault, *arguments, name="python", **options):
    return Faulty(eager(name), partial(fault, *arguments, **options))


def uncompiled(root, model_dir, adapters=None, dtype="float16", limits=None, **layout):
    build_bundle(root, model_dir, adapters, dtype=dtype, compiled=False, **layout)
    return describe_engine(root, model_dir, dtype, **limits or {})


class Edited(Runtime):
    """Another runtime, with `edit(request, answer)` done to what it recorded."""

    def __init__(self, inner, edit=None, **traits):
        self.name, self._inner, self._edit, self.asked = inner.name, inner, edit, []
        vars(self).update(traits)

    def run(self, bundle, batches, workdir, timeout_seconds):
        requests = {request.id: request for batch in batches for request in batch}
        self.asked.append(list(requests))
        recording = self._inner.run(bundle, batches, workdir, timeout_seconds)
        if self._edit is None:
            return recording
        answers = [a.model_copy(update=self._edit(requests[a.id], a)) for a in recording.answers]
        return recording.model_copy(update={"answers": tuple(answers)})


class Dead(Runtime):
    def __init__(self, name, failure, log="", advisory=False):
        self.name, self.advisory = name, advisory
        self._recording = Recording(runtime=name, failure=failure, log=log)

    def run(self, *_):
        return self._recording


class Native(Runtime):
    """transformers in real half precision: noise that owes nothing to the gate's measure of it."""

    name = "native"

    def __init__(
        self, model_dir, dtype, prepare=None, adapters=None, device="cpu", log_probs=False
    ):
        import torch
        from transformers import AutoModelForCausalLM, GenerationConfig

        self._model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=getattr(torch, dtype))
        self._model.to(device).generation_config = GenerationConfig()
        self._has_adapters, self._log_probs = bool(adapters), log_probs
        for name, folder in (adapters or {}).items():
            self._model.load_adapter(str(folder), name)
        if prepare:
            with torch.no_grad():
                prepare(self._model)

    def run(self, bundle, batches, *_):
        answers = [self._answer(request) for batch in batches for request in batch]
        return Recording(runtime=self.name, answers=answers)

    def _answer(self, request):
        import torch

        if request.adapter:
            self._model.enable_adapters()
            self._model.set_adapter(request.adapter)
        elif self._has_adapters:
            self._model.disable_adapters()
        ids = torch.tensor([request.prompt_ids], device=self._model.device)
        result = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new_tokens,
            eos_token_id=list(request.end_ids) or None,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        output = result.sequences[0, ids.shape[1] :].tolist()
        ended = output[-1] in request.end_ids
        output = output[:-1] if ended else output
        best = [float(logits.float().log_softmax(1).max()) for logits in result.logits]
        return Answer(
            id=request.id,
            prompt_ids=request.prompt_ids,
            output_ids=output,
            log_probs=best[: len(output)] if self._log_probs else (),
            finish_reason="end" if ended else "length",
        )


def describe_engine(root, model_dir, dtype="float16", tp_size=1, quantization=None, **limits):
    """Write an engine's config.json, over a checkpoint's if one is there."""
    path = root / "engine" / "config.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    model = json.loads((path if path.exists() else model_dir / "config.json").read_text())
    model = {"mapping": {"tp_size": tp_size, "pp_size": 1}} | model | {"dtype": dtype}
    model["quantization"] = {"quant_algo": quantization}
    build = {"max_batch_size": 8, "max_input_len": 255, "max_seq_len": 256, "max_num_tokens": 2048}
    document = {"toolchain": "torch", "version": "0", "build_config": build | limits}
    document |= {"format_version": FORMAT_VERSION, "built_for": None}
    path.write_text(json.dumps(document | {"pretrained_config": model}))
    return Bundle(root)


class Gate:
    """Runs the gate on one bundle, with small settings unless told otherwise."""

    def __init__(self, bundle, model_dir, workdir, **job):
        self.job = GateJob(
            bundle=bundle,
            runtimes=[],
            settings=GateSettings(),
            model_dir=model_dir,
            workdir=workdir,
            **job,
        )

    def __call__(self, *runtimes, settings=None, verdicts=None, **changes):
        chosen = GateSettings(**SMALL | (settings or {}))
        return run_gate(replace(self.job, runtimes=runtimes, settings=chosen, **changes), verdicts)


class Verdicts(dict):
    def put(self, key, verdict):
        self[key] = json.loads(json.dumps(verdict, allow_nan=False))


def causes(report, runtime="python"):
    return [found.cause for found in report.runtimes[runtime].findings]
