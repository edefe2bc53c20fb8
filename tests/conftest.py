import os
from pathlib import Path

import pytest
import torch

# Tests run side by side, each on one thread, and so do the commands that they start.
torch.set_num_threads(1)
os.environ |= {"OMP_NUM_THREADS": "1", "YOLO_OFFLINE": "true"}
# The Hub's client hands this to epoll, which overflows from 2^31 milliseconds.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 10**6))
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shared():
    """Third-party reference files, which are not part of the repository."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the third-party reference files in ../shared")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SSRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def same_precision_everywhere(monkeypatch, request):
    """Steps are compared closely, so on a CPU they run in float32 even where it has bfloat16."""
    if not request.node.get_closest_marker("cuda") and request.node.module.__name__ != "test_training":
        monkeypatch.setattr("train.has_bfloat16", lambda device: False)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A source and a target with different scenes, each a COCO data set. Do not change them."""
    from helpers import write_coco

    root = tmp_path_factory.mktemp("pair")
    return write_coco(root / "source"), write_coco(root / "target", seed=1, grey=150)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def charts_only_where_marked(monkeypatch, request):
    """curves.png takes longer to draw than a short run takes to train."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("ssrt.scoring.plots.curves", lambda rows, stream: None)


@pytest.fixture(scope="session")
def trained(pair, tmp_path_factory):
    """The checkpoint of a short run, which has begun to find the rectangles."""
    from helpers import flags

    import train

    return train.main(flags(*pair, tmp_path_factory.mktemp("run"), "--steps", 60, "--burn-in", 57)) / "last.pt"
