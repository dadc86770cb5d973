"""Builds one engine outside the pipeline, taking trtllm-build's flags."""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from enginesmith.errors import EnginesmithError
from enginesmith.files import new_folder
from enginesmith.model.attention import context_length
from enginesmith.toolchains.embedded.builder import build_engine
from enginesmith.toolchains.embedded.config import read_config
from enginesmith.toolchains.embedded.planning import resolve_flags
from enginesmith.toolchains.embedded.toolchain import EmbeddedToolchain
from enginesmith.toolchains.settings import ToolchainSettings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--checkpoint_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--gpu", help="such as A100-80GB; this machine's CPU by default")
    arguments, written = parser.parse_known_args()
    try:
        toolchain = EmbeddedToolchain(ToolchainSettings(gpu=arguments.gpu))
        toolchain.measure()
        shape = read_config(arguments.checkpoint_dir).shape
        context = context_length(shape.max_positions, shape.rope_scaling)
        flags, warnings = resolve_flags(shlex.join(written), context, shape.dtype)
        for warning in warnings:
            print(warning, file=sys.stderr)
        with new_folder(arguments.output_dir) as out, tempfile.TemporaryDirectory() as scratch:
            build_engine(arguments.checkpoint_dir, out, flags, toolchain.target, Path(scratch))
    except EnginesmithError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
