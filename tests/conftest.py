"""Each checkpoint and package is made once for the whole run."""

import functools
import os
from pathlib import Path

import pytest
from filelock import FileLock

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_WORKER:
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads would spin against the other workers


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """AOTPACK_TEST_STORE names a folder that keeps them between runs. Empty it after a change
    to the builder or a target."""
    own = tmp_path_factory.getbasetemp()
    of_this_run = (own.parent if IS_WORKER else own) / "store"
    folder = Path(os.environ.get("AOTPACK_TEST_STORE") or of_this_run)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def checkpoint(store):
    """checkpoint(name) is the folder of a tiny model in `support`. A hub id stays as it is."""

    @functools.cache
    def get(name):
        if "/" in name:
            return name
        from support.checkpoints import write_text_model
        from support.decode_checkpoints import DECODE_MODELS, write_decode_model
        from support.family_checkpoints import FAMILY_MODELS, write_family_model
        from support.pooling_checkpoints import POOLING_MODELS, PROMPTED_MODELS, write_pooling_model
        from support.vision_checkpoints import ALL_VISION_MODELS, write_vision_model

        with FileLock(store / f"{name}.lock"):
            if not (store / name).exists():
                writers = dict.fromkeys(ALL_VISION_MODELS, write_vision_model)
                writers |= dict.fromkeys(POOLING_MODELS | PROMPTED_MODELS, write_pooling_model)
                writers |= dict.fromkeys(FAMILY_MODELS, write_family_model)
                writers |= dict.fromkeys(DECODE_MODELS, write_decode_model)
                write = writers.get(name, write_text_model)
                write(name, store / f"{name}.partial").rename(store / name)
        return store / name

    return get


@pytest.fixture(scope="session")
def package(store, checkpoint):
    """package(name, weights, target) is the path of that checkpoint, built and verified."""

    def get(name, weights="f32", target="cpu"):
        path = store / f"{name.rpartition('/')[2]}-{weights}-{target}.pkg"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                from aotpack.builder import build

                build(checkpoint(name), target=target, weights=weights, output=path)
        return path

    return get


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    from support.package_host import write_certificate

    return write_certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture
def own_hub(certificate, tmp_path, monkeypatch):
    """A host of files that the hub's client takes for the hub."""
    from support.package_host import hosting, standing_for_the_hub

    with hosting(certificate) as host:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        yield from standing_for_the_hub(host, tmp_path / "hub", monkeypatch)


@pytest.fixture(scope="session")
def tiny_package(package):
    return package("qwen3", "int8")


@pytest.fixture(scope="session")
def smollm_package(package):
    return package("HuggingFaceTB/SmolLM2-135M-Instruct", "int8")
