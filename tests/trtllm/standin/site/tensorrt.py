import standin

__version__ = standin.SETTINGS.get("tensorrt", "10.7.0" if standin.IS_OLD else "10.14.1.48")
