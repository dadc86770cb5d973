"""ModelRunner and ModelRunnerCpp. Upstream drops unknown keywords; here they are a TypeError."""

import os
import signal
import time

import standin
import torch

import tensorrt_llm
from tensorrt_llm import _lora
from tensorrt_llm._executor import Executor
from tensorrt_llm._model import load_engine


class _Runner:
    def _start(self, name, rank, build, engine_dir, lora_dir):
        assert rank == tensorrt_llm.mpi_rank()
        assert lora_dir is None or isinstance(lora_dir, list)
        standin.record("load", runner=name, rank=rank)
        self.build, self.max_input_len, self.calls = build, build["max_input_len"], 0
        lora = build["lora_config"]
        folders = lora_dir or [f"{engine_dir}/{folder}" for folder in lora["lora_dir"]]
        if build["plugin_config"]["lora_plugin"] and not folders:
            raise RuntimeError(
                "LoRA weights are unspecified and also unavailable in the engine_dir"
            )
        self.adapters = {
            str(uid): _lora.read_peft(folder, lora["lora_target_modules"])
            for uid, folder in enumerate(folders)
        }

    def _generate(
        self,
        batch_input_ids,
        *,
        end_id,
        pad_id,
        max_new_tokens,
        top_k=1,
        temperature=1.0,
        num_beams=1,
        lora_uids=None,
        stop_words_list=None,
        return_dict=False,
        output_sequence_lengths=False,
        output_log_probs=False,
    ):
        assert (top_k, temperature, num_beams) == (1, 1.0, 1), "the stand-in is only greedy"
        assert None not in (end_id, pad_id)
        assert all(ids.dtype == torch.int32 for ids in batch_input_ids)
        prompts = [ids.tolist() for ids in batch_input_ids]
        self._fail_if_told()
        self._check_limits(prompts, max_new_tokens)
        standin.record("generate", size=len(prompts), rank=tensorrt_llm.mpi_rank())
        uids, stops = lora_uids or ["-1"] * len(prompts), stop_words_list or [[]] * len(prompts)
        results = [
            self._one(prompt, max_new_tokens, end_id, stop_words, uid)
            for prompt, stop_words, uid in zip(prompts, stops, uids, strict=True)
        ]
        rows, log_probs = zip(*results, strict=True)
        padded = [[row + [end_id] * (self.build["max_seq_len"] - len(row))] for row in rows]
        outputs = {"output_ids": torch.tensor(padded, dtype=torch.int32)}
        if output_sequence_lengths:
            outputs["sequence_lengths"] = torch.tensor([[len(row)] for row in rows])
        if output_log_probs:
            outputs["log_probs"] = torch.tensor([[[*row, 0.0]] for row in log_probs])
        return outputs if return_dict else outputs["output_ids"]

    def _fail_if_told(self):
        self.calls += 1
        if self.calls == 2 and standin.has_fault("segfault"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if standin.has_fault("rank 1 raises"):
            if tensorrt_llm.mpi_rank() == 1:
                raise RuntimeError("CUDA out of memory")
            time.sleep(600)  # in the all-reduce
        if standin.has_fault("hang"):
            time.sleep(600)

    def _check_limits(self, prompts, count):
        longest = max(map(len, prompts))
        for what, found, limit in (
            ("Input batch size", len(prompts), self.build["max_batch_size"]),
            ("Maximum input length", longest, self.max_input_len),
            (
                "Maximum input length + maximum new tokens",
                longest + count,
                self.build["max_seq_len"],
            ),
        ):
            if found > limit:
                raise RuntimeError(
                    f"{what} ({found}) exceeds the engine or specified limit ({limit})"
                )


class ModelRunner(_Runner):
    @classmethod
    def from_dir(cls, engine_dir, *, lora_dir=None, rank=0):
        runner = cls()
        runner.model, build = load_engine(engine_dir)
        runner._start("python", rank, build, engine_dir, lora_dir)
        return runner

    def generate(self, batch_input_ids, *, max_attention_window_size=None, **options):
        if sum(len(ids.tolist()) for ids in batch_input_ids) > self.build["max_num_tokens"]:
            raise ValueError("Couldn't assign input_ids: the shape is outside the profile")
        self.window = max_attention_window_size
        return self._generate(batch_input_ids, **{"max_new_tokens": 20, **options})

    def _one(self, prompt, count, end_id, stop_words, uid):
        split = _lora.split_by_shapes if standin.IS_OLD else _lora.read_from_start
        lora = uid != "-1" and split(self.adapters[uid], self.model.tp)
        ids, _, log_probs = self.model.generate(
            prompt, count, end_id, stop_words, lora, self.window
        )
        return prompt + ids, [0.0] * len(prompt) + log_probs


class ModelRunnerCpp(_Runner):
    @classmethod
    def from_dir(
        cls,
        engine_dir,
        *,
        lora_dir=None,
        rank=0,
        max_input_len=None,
        max_attention_window_size=None,
        kv_cache_enable_block_reuse=False,
    ):
        runner = cls()
        runner.session = Executor(
            engine_dir,
            reuse=kv_cache_enable_block_reuse,
            window=max_attention_window_size,
            lora_slots=0,
        )
        runner._start("cpp", rank, runner.session.build, engine_dir, lora_dir)
        runner.max_input_len = max_input_len or runner.max_input_len
        return runner

    def generate(self, batch_input_ids, **options):
        if tensorrt_llm.mpi_rank():
            return []
        if len(uids := sorted(set(options.get("lora_uids", ())) - {"-1"})) > 8:
            raise RuntimeError(f"PEFT Cache is full. Could not store taskId={uids[-1]}")
        return self._generate(batch_input_ids, **{"max_new_tokens": 1, **options})

    def _one(self, prompt, count, end_id, stop_words, uid):
        lora = () if uid == "-1" else (int(uid), *_lora.pack(self.adapters[uid]))
        ids, _, log_probs = self.session.run(prompt, count, end_id, stop_words, *lora)
        return ids, [0.0] * len(log_probs)  # normalized over the one token that is kept
