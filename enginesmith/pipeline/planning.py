"""Every check that needs no GPU and no weight download. The slow ones come last."""

from pathlib import Path
from typing import Any

from enginesmith.engine.info import Limits, LoraCapacity
from enginesmith.engine.runtime import Runtime
from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.gate import settings as gate
from enginesmith.hashing import key_of
from enginesmith.lora.spec import read_adapter
from enginesmith.mistakes import all_mistakes, checking, mistake
from enginesmith.model.config import check_layout, read_model, resolve_dtype
from enginesmith.model.spec import ModelSpec
from enginesmith.model.tokens import VOCABULARY_FILES
from enginesmith.pipeline.folders import about
from enginesmith.pipeline.plan import Part, Plan, name_sources
from enginesmith.pipeline.preflight import check_local_weights, check_tokenizer
from enginesmith.recipe import Recipe, load_variants
from enginesmith.recipe.loading import check_without_model
from enginesmith.runtimes import drop_doubted, load_runtime, offered_runtimes
from enginesmith.serving.digest import code_digest
from enginesmith.serving.drafts import check_vocabularies
from enginesmith.serving.settings import check_serving
from enginesmith.serving.trtllm_serve.config import plan_config
from enginesmith.sources.companions import adapter_tokenizer_warnings, missing_tokenizer_warnings
from enginesmith.sources.files import SourceFiles
from enginesmith.sources.locations import Reference
from enginesmith.sources.selection import TOKENIZER_FILES, is_license
from enginesmith.sources.source import Source, config_digest
from enginesmith.store import Store
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.flags import plugin_dtype, read_command, read_flags
from enginesmith.toolchains.flags.table import NEWEST
from enginesmith.toolchains.interface import EngineRequest, Toolchain
from enginesmith.toolchains.settings import ToolchainSettings
from enginesmith.values import Dtype

_LENGTH_FLAGS = {"max_seq_len", "max_input_len", "max_output_len", "max_num_tokens"}


def load_checked(path: Path, store: Store, variant: str | None = None) -> list[Recipe]:
    """Load a file's recipes. If one has mistakes, plan what is left of it, and report them all."""
    return load_variants(path, variant, lambda recipe: make_plan(recipe, store))


def make_plan(recipe: Recipe, store: Store, *, download: bool = False) -> Plan:
    """Pin a recipe's inputs, or refuse it with all of its mistakes.

    With `download`, weights in S3 that were never hashed are fetched, for exact keys.
    """
    with all_mistakes() as found:
        planner = _Planner(recipe, store)
        plan = planner.plan()
        check_local_weights(plan, store)
        if found:  # a sound recipe has this slow check only when there is something to validate
            check_tokenizer(plan, store)
    if found or not any(source.provisional for source in plan.sources.values()):
        return plan
    for files in planner.opened.values():
        files.identify(read=download or files.source.reference.scheme == "folder")
    return planner.plan()


def _toolchain(settings: ToolchainSettings) -> Toolchain:
    """The recipe's toolchain or, where that is a mistake, one to check the rest against."""
    with checking():
        return load_toolchain(settings)
    newest = {"version": "{}.{}".format(*NEWEST), "gpu": settings.gpu, "backend": settings.backend}
    other = newest if settings.name == "tensorrt_llm" else {}
    return load_toolchain(ToolchainSettings(name=settings.name, **other))


class _Planner:
    """After a mistake it carries on with what is left, and its plan is then only for checking."""

    def __init__(self, recipe: Recipe, store: Store) -> None:
        self.recipe, self.store = recipe, store
        self.toolchain = _toolchain(recipe.toolchain)
        self.opened: dict[Reference, SourceFiles] = {}
        self.warnings: list[str] = []

    def plan(self) -> Plan:
        self.warnings = []
        runtimes = self._runtimes()
        try:
            spec = self._read_model(self.recipe.reference)
        except InputError:
            check_without_model(self.recipe)
            raise
        lora = self._read_adapters(spec)
        recipe = self.recipe
        model = self._model_part(spec, lora)
        if "runtimes" not in recipe.gate.model_fields_set:
            kept, notes = drop_doubted([*runtimes.values()], model.expected_engine)
            runtimes = {runtime.name: runtime for runtime in kept}
            self.warnings += notes
        draft = None
        if recipe.draft:
            with checking("draft: "):
                draft = self._draft_part(model.engine.limits)
        has_tokenizer = any(name in model.tokenizer for name in VOCABULARY_FILES)
        self._check_gate(model, [*runtimes.values()], has_tokenizer)
        if recipe.benchmark:
            from enginesmith.bench.dataset import check_benchmark
            from enginesmith.bench.run import benchmark_limits

            with checking():
                check_benchmark(
                    recipe.benchmark,
                    benchmark_limits(recipe.benchmark, model.expected_engine, recipe.serving),
                    len(self._adapters(merged=False)),
                    streams=recipe.serving.streaming,
                )
        serving = self._serving(model, [*runtimes.values()], has_tokenizer)
        if serving is None and (recipe.serving.changed() or recipe.serving.notes):
            self.warnings.append(
                "serving has no effect, because the release gets no Triton repository. Add triton "
                "to validate.runtimes."
            )
        adapters = self._adapters(merged=False)
        sources = name_sources([model, draft] if draft else [model], adapters)
        self.warnings += [
            f"The weights in {source.reference} have not been hashed yet, so keys are provisional."
            for source in sources.values()
            if source.provisional
        ]
        self.warnings += [warning for source in sources.values() for warning in source.warnings]
        self.warnings += missing_tokenizer_warnings(self._open(recipe.reference).small_files())
        return Plan(
            recipe=recipe,
            model=model,
            draft=draft,
            adapters=adapters,
            licenses=self._licenses(sources),
            runtimes=tuple(runtimes),
            suite=gate.identity(recipe.gate),
            serving=serving,
            warnings=tuple(dict.fromkeys(self.warnings)),
        )

    def _open(self, reference: Reference) -> SourceFiles:
        if reference not in self.opened:
            self.opened[reference] = SourceFiles.open(reference, self.store)
            self.opened[reference].identify(read=False)
        return self.opened[reference]

    def _runtimes(self) -> dict[str, Runtime]:
        # Only Triton speculates, so only it can show that a draft does no harm.
        offered = offered_runtimes(self.toolchain.target)
        speculates = self.recipe.draft and "triton" in offered
        names = (*self.recipe.gate.runtimes, *(["triton"] if speculates else []))
        runtimes = {}
        for name in names:
            with checking("validate.runtimes: "):
                runtimes[name] = load_runtime(name, self.toolchain.target, self.recipe.serving)
        is_executed = any(each.executes_engine and not each.advisory for each in runtimes.values())
        if not is_executed and runtimes.keys() == {*names}:
            mistake(
                f"validate.runtimes: none of {', '.join(names)} executes the built engine, so it "
                "could not be published. Add cpp."
            )
        if "pytorch" in runtimes and any(each.merge for each in self.recipe.adapters.values()):
            mistake(
                "validate.runtimes: pytorch runs the original weights, which lack the merged "
                "adapters. Remove pytorch, or `merge`."
            )
        fallback = "cpp" if "cpp" in offered else "openai"
        return runtimes or {fallback: load_runtime(fallback, self.toolchain.target)}

    def _check_gate(self, model: Part, runtimes: list[Runtime], has_tokenizer: bool) -> None:
        engine = model.expected_engine
        limits = gate.tightest_limits(runtimes, engine)
        with checking():
            gate.check_prompts(self.recipe.gate, engine.vocab_size, limits, has_tokenizer)
        self.warnings += [doubt for runtime in runtimes for doubt in runtime.doubts(engine)]

    def _adapters(self, *, merged: bool) -> dict[str, Source]:
        adapters = sorted(self.recipe.adapters.items())
        return {name: self._open(a.reference).source for name, a in adapters if a.merge == merged}

    def _read_model(self, reference: Reference) -> ModelSpec:
        files = self._open(reference)
        with about(files.source), files.reading(files.small_files()) as folder:
            return read_model(folder)

    def _read_adapters(self, spec: ModelSpec) -> LoraCapacity | None:
        """What the unmerged adapters need together. Those that are refused leave the recipe."""
        needs, refused = [], set(self.recipe.adapters)
        model_files = self._open(self.recipe.reference).small_files()
        for name, adapter in self.recipe.adapters.items():
            with checking():
                files = self._open(adapter.reference)
                with about(files.source), files.reading(files.small_files()) as folder:
                    read = read_adapter(folder, spec, merged=adapter.merge)
                    warnings = [*read.warnings, *adapter_tokenizer_warnings(folder, model_files)]
                self.warnings += [f"{name}: {warning}" for warning in warnings]
                needs += [] if adapter.merge else [read.capacity]
                refused.remove(name)
        self.recipe = self.recipe.without_adapters(refused)
        modules = tuple(sorted({module for need in needs for module in need.modules}))
        rank = max((need.max_rank for need in needs), default=0)
        return LoraCapacity(modules=modules, max_rank=rank) if needs else None

    def _model_part(self, spec: ModelSpec, lora: LoraCapacity | None) -> Part:
        recipe = self.recipe
        dtype, warnings = self._dtype(spec, read_flags(recipe.build))
        request = EngineRequest(
            model=spec,
            dtype=dtype,
            tp_size=recipe.tp_size,
            pp_size=recipe.pp_size,
            flags=recipe.build,
            lora=lora,
            merges_adapters=any(adapter.merge for adapter in recipe.adapters.values()),
            quantization=recipe.quantization,
            draft_tokens=recipe.draft.tokens if recipe.draft else 0,
        )
        merged = sorted(self._adapters(merged=True).values(), key=lambda source: source.key)
        part = self._part(recipe.reference, request, tuple(merged))
        if part.merged and part.converted_by_toolchain:
            mistake(
                "`merge: true` needs enginesmith's converter, and this model goes through its "
                "toolchain's. Remove `merge`, or merge the adapter with PEFT first."
            )
        self.warnings += [*warnings, *part.engine.warnings]
        return part

    def _draft_part(self, limits: Limits) -> Part:
        """Unless told otherwise, a draft takes every request that its target does."""
        draft = self.recipe.draft
        assert draft is not None
        spec = self._read_model(draft.reference)
        with checking():
            check_vocabularies(
                self._open(self.recipe.reference).small_files(),
                self._open(draft.reference).small_files(),
            )
        flags, notes = read_command(draft.build)
        inherited = {"max_batch_size": limits.max_batch_size}
        if not _LENGTH_FLAGS & flags.keys():
            longest = min(limits.max_seq_len, spec.max_positions)
            inherited |= {"max_seq_len": longest, "max_input_len": longest - 1}
            inherited["max_num_tokens"] = max(limits.max_num_tokens, longest)
        dtype, warnings = self._dtype(spec, flags)
        request = EngineRequest(
            model=spec, dtype=dtype, tp_size=draft.tp_size, flags=inherited | flags, is_draft=True
        )
        part = self._part(draft.reference, request)
        not_given = tuple(f"build: {name} " for name in inherited.keys() - flags.keys())
        notes += [note for note in part.engine.warnings if not note.startswith(not_given)]
        self.warnings += [f"draft: {warning}" for warning in (*warnings, *notes)]
        return part

    def _dtype(self, spec: ModelSpec, flags: dict[str, Any]) -> tuple[Dtype, list[str]]:
        """`auto` follows a pasted command, whose plugins work only in the dtype that they name."""
        dtype, warnings = resolve_dtype(spec, self.recipe.dtype)
        named = plugin_dtype(flags) if self.recipe.toolchain.name == "tensorrt_llm" else None
        if self.recipe.dtype != "auto" or named in (None, dtype):
            return dtype, warnings
        note = f"dtype is {named}, which the flags in `build` name, in place of {dtype}."
        dtype, warnings = resolve_dtype(spec, str(named))
        return dtype, [note, *warnings]

    def _part(
        self, reference: Reference, request: EngineRequest, merged: tuple[Source, ...] = ()
    ) -> Part:
        files = self._open(reference)
        for layout in ((request.tp_size, 1), (1, request.pp_size)):
            with checking():
                check_layout(request.model, *layout)
        return Part(
            source=files.source,
            tokenizer=files.digests(TOKENIZER_FILES),
            vocabulary=_vocabulary_digest(files),
            merged=merged,
            request=request,
            engine=self.toolchain.plan(request),
            target=self.toolchain.target,
        )

    def _serving(
        self, model: Part, runtimes: list[Runtime], has_tokenizer: bool
    ) -> dict[str, Any] | None:
        recipe = self.recipe
        if not model.target.has_engine:
            self.warnings += recipe.serving.notes
            return plan_config(
                recipe.serving,
                model.expected_engine,
                model.engine.flags,
                adapters=len(recipe.adapters),
                has_tokenizer=has_tokenizer,
            )
        if not any(runtime.serves_repository for runtime in runtimes):
            return None
        self.warnings += check_serving(
            recipe.serving,
            model.request,
            model.engine,
            model.target,
            has_draft=recipe.draft is not None,
            has_tokenizer=has_tokenizer,
        )
        settings = recipe.serving.identity()
        return {**settings, "draft_tokens": model.request.draft_tokens, "code": code_digest()}

    def _licenses(self, sources: dict[str, Source]) -> dict[str, str]:
        return {
            f"{folder}/{name}": digest
            for folder, source in sources.items()
            for name, digest in SourceFiles(source, self.store)
            .digests(filter(is_license, source.paths))
            .items()
        }


def _vocabulary_digest(files: SourceFiles) -> str:
    """Calibration tokenizes plain text, so it reads no chat template or generation setting."""
    unread = ("chat_template", "generation_config", "config")
    digests = files.digests(name for name in TOKENIZER_FILES if not name.startswith(unread))
    if (name := "tokenizer_config.json") in digests:
        config = read_json(files.small_files() / name)
        digests[name] = config_digest(config | {"chat_template": None})
    return key_of(digests)
