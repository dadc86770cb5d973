"""Settings of this machine or worker, read from ENGINESMITH_* variables."""

from pathlib import Path

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from enginesmith.errors import InputError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ENGINESMITH_", env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: Path.home() / ".cache" / "enginesmith")
    """The work area. It also holds the default store."""

    store: str | None = None
    """A folder or s3://bucket/prefix."""

    tools: Path | None = None
    """Holds what is set up on demand and is safe to share between work areas."""

    work_area_gb: float = Field(default=500, gt=0)
    """Local copies beyond this size are dropped, least recently used first."""

    trtllm_pythons: dict[str, Path] = {}
    """The interpreter for each TensorRT-LLM version, as JSON: {"1.2.1": "/opt/v1/bin/python"}."""

    recipes: Path = Path("configs")
    """The folder in which a deployment looks up recipes by name."""

    pools: dict[str, str] = {}
    """Work pools that build for a GPU or its family, as JSON: {"A100-40GB": "small"}."""

    queue_timeout_seconds: float = Field(default=12 * 3600, gt=0)
    """How long a step may wait for a worker."""

    @field_validator("home", "tools")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @property
    def store_location(self) -> str:
        return self.store or str(self.home / "store")

    @property
    def tools_dir(self) -> Path:
        return self.tools or self.home / "tools"


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"ENGINESMITH_{str(first['loc'][0]).upper()}: {first['msg']}.") from None
    except SettingsError as error:
        raise InputError(f"An ENGINESMITH_* variable is not valid JSON: {error}.") from None
