"""The command that starts Triton on a repository: alone, as a leader, or as an orchestrator."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from enginesmith.engine.info import read_engine
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError
from enginesmith.serving.installation import embedded_triton, image_tritonserver, why_unavailable
from enginesmith.toolchains.trtllm.environment import activated, known_pythons
from enginesmith.toolchains.trtllm.launch import mpi_prefix
from enginesmith.toolchains.trtllm.versions import exact_version

EXIT_SECONDS = 5
_MOST_THREADS = 512
_ENGINE_ONLY = ("--model-control-mode=explicit", "--load-model=tensorrt_llm")
_NO_POOLS = ("--pinned-memory-pool-byte-size=0", "--enable-peer-access=false")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str | None]


def plan_launch(
    bundle: Bundle, repository: Path, scratch: Path, host: str, http_port: int, grpc_port: int
) -> Launch:
    """Shared-memory files are named after `scratch`, so that they can be found afterwards."""
    engine = bundle.engine
    # A Python model needs one of the backend's threads for each request that it is waiting on.
    threads = min(32 + 2 * engine.limits.max_batch_size, _MOST_THREADS)

    def options(rank: int = 0) -> list[str]:
        return [
            f"--model-repository={repository}",
            f"--http-address={host}",
            f"--http-port={http_port}",
            f"--grpc-address={f'[{host}]' if ':' in host else host}",
            f"--grpc-port={grpc_port}",
            "--allow-metrics=false",
            "--disable-auto-complete-config",
            f"--exit-timeout-secs={EXIT_SECONDS}",
            f"--backend-config=python,shm-region-prefix-name={scratch.name}_{rank}_",
            f"--backend-config=python,thread-pool-size={threads}",
        ]

    if engine.toolchain == "torch":
        command, env = embedded_triton(scratch)
        return Launch([*command, *options(), "--pinned-memory-pool-byte-size=0"], env)

    if not (server := str(image_tritonserver() or "")):
        raise InputError(why_unavailable(engine.toolchain))
    # The Python models run in the first python3 on PATH, which should not be enginesmith's.
    python = known_pythons().get(exact_version(engine.version))
    env = activated(python) if python else {}
    draft_ranks = read_engine(bundle.draft_dir).world_size if bundle.draft_dir else 0
    if draft_ranks and max(draft_ranks, engine.world_size) > 1:
        # Two engines cannot share MPI's one world, so the server spawns the ranks of each.
        spawning = {"TRTLLM_ORCHESTRATOR": "1", "TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES": "1"}
        return Launch([*mpi_prefix(1), server, *options(), *_NO_POOLS], {**env, **spawning})
    command = [server, *options()]
    if engine.world_size > 1:
        command = [*mpi_prefix(1), *command]
        # The other ranks never finish loading the engine, so only rank 0 listens.
        for rank in range(1, engine.world_size):
            command += [":", "-n", "1", server, *options(rank), *_ENGINE_ONLY]
    return Launch(command, {**env, "TRTLLM_ORCHESTRATOR": None})
