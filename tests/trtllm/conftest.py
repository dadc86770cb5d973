import pytest

from tests.trtllm.standin import install_worker


@pytest.fixture
def use(monkeypatch):
    """Makes this process, and the commands that it starts, the given worker."""

    def become(worker):
        for name, value in worker.env.items():
            monkeypatch.setenv(name, value)
        return worker

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return become


@pytest.fixture
def new_worker(tmp_path, use):
    def install(version="1.2.1", **options):
        number = len(list(tmp_path.glob("worker *")))
        return use(install_worker(tmp_path / f"worker {number}", version, **options))

    return install


@pytest.fixture(scope="session")
def native_worker(tmp_path_factory):
    """One shared worker with C++ libraries for each version. Do not configure it."""
    workers = {}

    def get(version):
        if version not in workers:
            root = tmp_path_factory.mktemp("native worker")
            workers[version] = install_worker(root, version, native=True)
        return workers[version]

    return get
