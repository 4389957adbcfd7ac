from pathlib import Path

import pytest

from fakelowp import library
from tests.library.building import EXAMPLES, build, forgetting_libraries


@pytest.fixture(autouse=True)
def clean_registries():
    with forgetting_libraries():
        yield


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The path of each example, and of awkward.c, as a shared library."""
    folder = tmp_path_factory.mktemp("libraries")
    sources = [*EXAMPLES.glob("custom_ops/*.c"), *EXAMPLES.glob("subgraph_backend/*.c")]
    sources.append(Path(__file__).with_name("awkward.c"))
    return {source.stem: build(source, folder / f"{source.stem}.so") for source in sources}


@pytest.fixture
def gemm(built):
    return library.load(built["gemm"])


@pytest.fixture
def relu(built):
    return library.load(built["relu"])


@pytest.fixture
def exp_log(built):
    return library.load(built["exp_log"])


@pytest.fixture
def awkward(built):
    return library.load(built["awkward"])
