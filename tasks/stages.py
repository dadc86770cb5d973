"""One task for each stage. Local runs and fleet runs use the same ones."""

from enginesmith.pipeline import start
from enginesmith.pipeline.stages import benchmark as _benchmark
from enginesmith.pipeline.stages import build as _build
from enginesmith.pipeline.stages import convert as _convert
from enginesmith.pipeline.stages import download as _download
from enginesmith.pipeline.stages import publish as _publish
from enginesmith.pipeline.stages import validate as _validate
from enginesmith.tasks.policy import retried

plan = retried(start.start_job, "plan")
download = retried(_download.download, "download {part.label}")
keep_licenses = retried(_download.keep_licenses, "licenses")
share_sources = retried(_download.share_sources, "share sources")
convert = retried(_convert.convert, "convert {part.label}")
convert_lora = retried(_convert.convert_lora, "lora {name}")
build = retried(_build.build, "build {part.label}")
validate = retried(_validate.validate, "validate")
benchmark = retried(_benchmark.benchmark, "benchmark")
publish = retried(_publish.publish, "publish")
