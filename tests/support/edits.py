"""Changed copies of the fixtures."""

import json
import shutil

from tests.support.models import FIXTURES

ABSENT = object()


def changed_copy(fixture, folder, **changes):
    """Copy a fixture such as "models/qwen2", and set or remove fields of its config."""
    shutil.copytree(FIXTURES / fixture, folder, copy_function=shutil.copyfile)
    [path] = folder.glob("*config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({key: value for key, value in config.items() if value is not ABSENT})
    )
    return folder


def load_tensors(folder):
    from safetensors.torch import load_file

    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for path in files for name, tensor in load_file(path).items()}


def remove_weights(folder):
    for path in folder.glob("*.safetensors*"):
        path.unlink()


def change_tensors(folder, changes):
    """Set or remove tensors. All end up in one file."""
    from safetensors.torch import save_file

    tensors = load_tensors(folder) | changes
    remove_weights(folder)
    name = "model" if (folder / "config.json").exists() else "adapter_model"
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not ABSENT}
    save_file(kept, folder / f"{name}.safetensors")
    return folder
