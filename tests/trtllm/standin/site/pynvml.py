import standin

_state = {}


def nvmlInit():
    _state["driver"] = standin.SETTINGS["driver"]


def nvmlSystemGetDriverVersion():
    return _state["driver"]
