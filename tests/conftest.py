"""The suite has tiers. A file with no `pytestmark` is in the fast one, `pytest --fast`, which loads no framework.

Keras takes one backend a process, so files marked `engine` run once for each: `pytest --backend jax -m engine`.
"""

import functools
import os
import re
import sys

import pytest
from hypothesis import settings

from tests.support import UNOPTIMIZED, Cli, tiny_arguments

TIER_MARKS = {"engine", "framework", "waits", "gpu"}  # those that scripts/test.sh selects

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=("tensorflow", "jax"), default="tensorflow")
    parser.addoption("--fast", action="store_true", help="only the tests that need no framework")
    parser.addoption("--slow", action="store_true", help="only the tests that are otherwise left out")


def pytest_configure(config):
    os.environ["NO_GCE_CHECK"] = "true"
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {UNOPTIMIZED}".strip()
    os.environ["KERAS_BACKEND"] = config.getoption("--backend")


def pytest_ignore_collect(collection_path, config):
    """By the file's text, since importing it may load a framework."""
    if config.getoption("--fast") and collection_path.match("test_*.py"):
        return not is_fast(collection_path) or None
    return None


@functools.cache
def is_fast(file):
    return not re.search("^pytestmark", file.read_text(encoding="utf-8"), re.MULTILINE)


def pytest_collection(session):
    """Before any test imports Keras: a framework's devices cannot change once it has started."""
    from tfmp.engines import Runtime, open_engine

    if not session.config.getoption("--fast"):
        open_engine(Runtime(session.config.getoption("--backend"), replicas=2))


@pytest.hookimpl(tryfirst=True)  # before -m leaves any out
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not (is_fast(item.path) or TIER_MARKS & {mark.name for mark in item.iter_markers()}):
            raise pytest.UsageError(f"{item.nodeid} runs in no tier. Mark it with one of {sorted(TIER_MARKS)}.")

    def is_slow(item):
        return any(config.getoption("--backend") in mark.args or not mark.args for mark in item.iter_markers("slow"))

    config.hook.pytest_deselected(items=[item for item in items if is_slow(item) != config.getoption("--slow")])
    items[:] = [item for item in items if is_slow(item) == config.getoption("--slow")]


@pytest.fixture(autouse=True)
def loading_no_framework_in_the_fast_tier(request):
    yield
    if request.config.getoption("--fast") and {"keras", "tensorflow", "jax"} & set(sys.modules):
        pytest.exit(f"A framework was loaded by the end of {request.node.nodeid}. Give that file a `pytestmark`.", 1)


def pytest_runtest_setup(item):
    from tfmp.hardware.nvml import query_gpus

    if item.get_closest_marker("gpu") and not query_gpus().gpus:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    os.environ["TFMP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def backend(request):
    return request.config.getoption("--backend")


@pytest.fixture(scope="session")
def make_engine(backend):
    from tfmp.engines import Runtime, open_engine

    def make(precision="fp32", replicas=1, xla=False):
        return open_engine(Runtime(backend, "cpu", replicas, precision, False, xla or backend == "jax"))

    return make


@pytest.fixture(scope="session")
def engine(make_engine):
    return make_engine()


@pytest.fixture(scope="session")
def cli(backend):
    return Cli(backend)


@pytest.fixture(scope="session")
def trained_run(cli, tmp_path_factory):
    """A tiny Transformer that has learnt some of the demo corpus. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    settings = ("train.max_steps=200", "train.save_every=50", "train.log_every=50", "train.batch_tokens=512")
    cli.ok("train", *tiny_arguments(folder, *settings, "optimizer.learning_rate=1e-2", "model.dropout=0", "xla=null"))
    return folder
