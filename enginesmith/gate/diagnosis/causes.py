"""Every cause that the gate can name, with its fix, and the log lines that give some away."""

import re

from enginesmith.gate.report import Finding

CAUSES = {
    "bos_missing": "Set add_special_tokens to true in whatever tokenizes the prompt.",
    "bos_doubled": "Add BOS once: a chat template that writes it must not get another.",
    "other_tokenizer": (
        "Point preprocessing and postprocessing at the model's own tokenizer, with "
        "add_special_tokens set to true."
    ),
    "other_chat_template": (
        "Serve with the chat template in the model's own tokenizer files, or validate against a "
        "copy of the model that has the server's."
    ),
    "other_original": (
        "Validate against the files that the release was built from (`enginesmith show` names "
        "them), or build a release from these."
    ),
    "prompt_truncated": "Raise the runtime's input limit to the engine's, or refuse such prompts.",
    "prompt_echoed": "Set exclude_input_in_output, or cut the prompt off the output.",
    "adapter_not_applied": (
        "Check that requests carry the adapter, and that the engine, its lora_plugin and the "
        "adapter share one dtype."
    ),
    "wrong_adapter": (
        "Give each adapter its own task id, and never reuse an id: the cache keeps the old weights."
    ),
    "adapter_scale": (
        "Fold lora_alpha / r (over the root of r for rsLoRA) into B exactly once. "
        "`enginesmith convert-lora` does."
    ),
    "adapter_module_lost": "Add the module to lora_target_modules, and check the packed rows.",
    "adapter_layer_lost": "Check the packed rows' layer numbers, which are global across stages.",
    "adapter_sliced": (
        "Build with a TensorRT-LLM whose C++ runtime slices LoRA correctly (1.x), use tp_size 1, "
        "or fold the adapter in with `merge: true`."
    ),
    "adapter_not_sent": (
        "Send the weights and config with a task id's first request, and again after an eviction. "
        "gptManagerBenchmark needs --lora_dir."
    ),
    "adapter_rejected": "Build with lora_target_modules and max_lora_rank that fit the adapter.",
    "adapter_not_shown": (
        "Add prompts that the adapter was trained for to `validate.prompts`, or raise "
        "max_new_tokens. If none shows a change, the adapter is untrained."
    ),
    "rope_lost": "Convert again, keeping rope_theta and rope_scaling (or rope_parameters).",
    "window_lost": "Give the runtime the model's sliding_window as max_attention_window_size.",
    "wrong_block": (
        "Compare that block's weights in the checkpoint with the model's: their names, their "
        "order, and their split across ranks. If they are right, try tp_size 1 and no plugins."
    ),
    "kv_cache_quantized": "Keep the KV cache in 16 bits, or build the engine with that cache.",
    "early_stop": "Check the runtime's output limit, KV cache size and stop words.",
    "wrong_eos": (
        "Stop at every id in the model's generation_config.json and at no other: one as end_id, "
        "the rest as stop words."
    ),
    "checkpoint_differs": (
        "Quantize the original again. If that gives the same checkpoint, the converter is at fault."
    ),
    "quality_loss": (
        "Use more bits, or int4_awq with calibration prompts like your own, or raise "
        "`validate.max_kl_divergence`."
    ),
    "quality_not_measured": (
        "Give `validate` the checkpoint with --checkpoint, or remove `validate.max_kl_divergence`."
    ),
    "non_finite": "Build in bfloat16, or the model's own dtype, and check the weights for NaN.",
    "date_changed": "Validate again, with the runtimes and the judge in one time zone.",
    "no_tokens": "Have the server return token ids, or validate against a model with a tokenizer.",
    "no_speculation": "Check that the server names the draft model and gets num_draft_tokens.",
    "library_mismatch": (
        "Run with the very libraries that built the engine, or build again with these. "
        "`enginesmith doctor` lists them."
    ),
    "out_of_memory": "Free the device, lower the engine's limits, or raise tp_size.",
    "timeout": "Look for a hang in the log, or raise `validate.timeout_seconds`.",
    "runtime_failed": "Read the runtime's log in the report.",
    "reference_failed": "Check that transformers loads the model without remote code.",
    "unexplained": (
        "Compare the answers in the report, starting at the first marked token. Try tp_size 1 and "
        "default build flags to narrow it down."
    ),
}

UNEXPLAINED_ADAPTER = (
    "The base model is not at fault. Check that this is the very adapter that was converted, "
    "then convert it again and try tp_size 1."
)

# The first that matches wins.
_SYMPTOMS = (
    (
        "adapter_not_sent",
        "A request named an adapter whose weights the runtime was never sent.",
        r"(task|lora|adapter).*not (found )?in (the )?(\w+ )?cache",
    ),
    ("non_finite", "The engine computed NaN or infinity.", r"non-finite|not finite"),
    (
        "library_mismatch",
        "The engine does not load with this build of the runtime's libraries.",
        r"d == a \+ length|serialization assertion|serialized engine version"
        r"|engine plan file is not compatible|different TensorRT-LLM version|expected length"
        r"|undefined symbol|version .(GLIBC|GLIBCXX|CXXABI)_[\d.]+. not found"
        r"|\.so[.\d]*: cannot open shared object file|library version mismatch",
    ),
    (
        "adapter_rejected",
        "The runtime refused the adapter.",
        r"max_lora_rank|max_low_rank|lora module .* not enabled|lora_weights has to few values"
        r"|lora.*same data type",
    ),
    ("out_of_memory", "The runtime ran out of memory.", r"out of memory|bad_alloc"),
    ("timeout", "The runtime did not finish in time.", r"timed out"),
)
_HARMLESS = re.compile(r"\bwarn(ing)?\b|\[W\]|^W\d{4} ", re.IGNORECASE)


def finding(cause: str, summary: str, evidence: str) -> Finding:
    """Return a finding with the fix that belongs to its cause."""
    return Finding(cause=cause, summary=summary, evidence=evidence, fix=CAUSES[cause])


def explain_failure(message: str, log: str = "") -> Finding:
    """Name the cause of an error from its own words, or else from the log."""
    errors = "\n".join(line for line in log.splitlines() if not _HARMLESS.search(line))
    # Triton's repository provokes a cache miss on purpose, so in a log that symptom comes last.
    for text, symptoms in ((message, _SYMPTOMS), (errors, (*_SYMPTOMS[1:], _SYMPTOMS[0]))):
        for cause, summary, pattern in symptoms:
            for line in text.splitlines():
                if re.search(pattern, line[:2000], re.IGNORECASE):
                    return finding(cause, summary, f"It said: {line.strip():.400}")
    return finding("runtime_failed", "The runtime failed.", f"It said: {message:.400}")
