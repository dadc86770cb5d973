"""The package stage, which takes the place of convert and build in a release without an engine."""

from pathlib import Path

from enginesmith.engine.runtime import SERVE_FOLDER, WEIGHTS_FOLDER
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.stage import Inputs, Output, Records, Stage, stage_key
from enginesmith.pipeline.stages.build import engine_inputs
from enginesmith.pipeline.stages.download import original_files
from enginesmith.serving.trtllm_serve.config import write_folder
from enginesmith.store import StageOutput
from enginesmith.store.disk import copy_and_digest
from enginesmith.toolchains.engineless.toolchain import stage_for_serving

PACKAGE_VERSION = 1
"""Part of both keys. Raise it when the same inputs would give other files."""


class Package(Stage):
    """Stores the original weights, and trtllm-serve's configuration, where readers reach them."""

    name = "package"
    step = "prepare"
    reads = ("download",)

    @property
    def inputs(self) -> Inputs:
        model = self.plan.model
        return engine_inputs(model) | {
            "tokenizer": model.tokenizer,
            "config": self.plan.serving,
            "packager": PACKAGE_VERSION,
        }

    def outputs(self, records: Records) -> dict[str, Output]:
        """The weights have a key of their own, so that no other change stores them again."""
        model = self.plan.model
        weights = stage_key(
            model.source.content | {"dtype": model.request.dtype, "packager": PACKAGE_VERSION}
        )
        return {
            WEIGHTS_FOLDER: Output("weights", weights, self._copy_weights, published=True),
            SERVE_FOLDER: Output(
                "package", stage_key(self.inputs), self._configure, published=True
            ),
        }

    def is_forced(self, options: Options) -> bool:
        return options.rebuild

    def _copy_weights(self, context: Context, records: Records, out: Path) -> StageOutput:
        model = self.plan.model
        with (
            original_files(context, records, model.source) as source,
            context.store.scratch() as scratch,
        ):
            stage_for_serving(source, scratch / "model", model.request)
            # Copies, because the source is watched for edits only until this block ends.
            digests = {
                file.name: copy_and_digest(file, out / file.name)
                for file in (scratch / "model").iterdir()
                if file.name in ("config.json", *model.source.weights)
                or file.name.endswith(".index.json")
            }
        return StageOutput(digests=digests)

    def _configure(self, context: Context, records: Records, out: Path) -> StageOutput:
        model, config = self.plan.model, self.plan.serving
        assert config is not None
        tokenizer = context.store.materialize(records["tokenizer"])
        engine = model.expected_engine
        write_folder(out, config, engine, model.target.gpu, tokenizer, model.request.model)
        return StageOutput(meta={"engine": engine.model_dump(mode="json")})
