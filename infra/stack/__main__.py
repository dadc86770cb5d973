import argparse
import shlex
from pathlib import Path

from infra.stack import services, topology


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m infra.stack")
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("--folder", type=Path, default=Path(".stack"), help="holds all its state")
    parser.add_argument("--recipes", type=Path, help="default: FOLDER/recipes")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if arguments.action == "down":
        services.stop_all(folder)
        return
    if len(services.running(folder)) < 2 + len(topology.WORKERS):
        services.stop_all(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            topology.up(folder, (arguments.recipes or folder / "recipes").resolve())
        except BaseException:
            services.stop_all(folder)
            raise
    print(f"The stack is up. Prefect's UI is at {topology.ui_address(folder)}")
    print(f"To use it from this shell: . {shlex.quote(str(arguments.folder / 'env'))}")


main()
