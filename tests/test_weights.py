"""Every importer against the outputs of the library that wrote the file."""

import json
import re
import runpy
import subprocess
import sys
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import huggingface_hub
import numpy as np
import pytest
import torch
from conftest import ROOT
from helpers import hub_model as download
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.optimize import linear_sum_assignment

from rtdetr import RTDETR, weights
from rtdetr.model import model_name


def assert_same_set(out, logits, boxes):
    """Near ties in query selection reorder rows, so rows are paired up first."""
    ours, theirs = torch.cat([out.logits[0], out.boxes[0]], 1), torch.cat([logits, boxes], 1)
    distance = torch.cdist(ours, theirs, p=float("inf")).numpy()
    assert distance[linear_sum_assignment(distance)].max() < 1e-3
    assert theirs.std(0).min() > 2e-3  # the rows differ, so agreeing means something


def randomise(model, gain=1.0):
    for key, value in model.state_dict().items():
        if not value.is_floating_point() or key.endswith("points_scale"):
            continue
        if value.ndim > 1:
            value.normal_(0, (gain if value.ndim == 4 else 1) * value[0].numel() ** -0.5)
        elif key.endswith(("running_var", "weight")):
            value.uniform_(0.8, 1.2)
        else:
            value.normal_(0, 0.05)
    return model.eval().requires_grad_(False)


def picture():
    return torch.rand(1, 3, 10, 14).repeat_interleave(16, 2).repeat_interleave(16, 3)  # 160x224


@pytest.mark.parametrize("name", ["v1_r18", "v2_r50", "v2_hgnetv2_l"])
@torch.no_grad()
def test_official(shared, tmp_path, name):
    maker = runpy.run_path(shared / "reference/make_checkpoint.py")
    reference = shared / f"reference/{name}.npz"
    torch.save({"ema": {"module": maker["state_dict"](reference)}}, tmp_path / "w.pth")
    model = RTDETR.from_pretrained(tmp_path / "w.pth").eval()
    expected = [torch.from_numpy(np.load(reference)[key]) for key in ("logits", "boxes")]
    assert_same_set(model(maker["image"]()), *expected)
    assert model.classes[:4] == ["person", "bicycle", "car", "motorcycle"] and len(model.classes) == 80


@pytest.fixture(scope="module", params=["RTDetr", "RTDetrV2"])
def hub_model(request, tmp_path_factory):
    import transformers

    torch.manual_seed(0)
    small = request.param == "RTDetr"  # v1 as R18, v2 as R50
    backbone = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"} if small else {}
    shape = {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 3} if small else {}
    config = getattr(transformers, request.param + "Config")(
        backbone_config=transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **backbone),
        id2label={0: "person", 1: "motorbike", 2: "Car"},
        batch_norm_eps=1e-5 if small else 1e-2,
        **shape,
    )
    model = randomise(getattr(transformers, request.param + "ForObjectDetection")(config))
    folder = tmp_path_factory.mktemp("hub")
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("names", ["4.x", "5.x"])
@torch.no_grad()
def test_transformers(hub_model, tmp_path, names):
    peer, folder = hub_model
    if names == "5.x":
        peer.save_pretrained(folder := tmp_path, save_original_format=False)
    assert any("out_proj" in key for key in load_file(folder / "model.safetensors")) == (names == "4.x")
    image = picture()
    expected = peer(image)
    assert_same_set(RTDETR.from_pretrained(folder).eval()(image), expected.logits[0], expected.pred_boxes[0])


def test_class_rows_follow_names(hub_model):
    peer, folder = hub_model
    head = RTDETR.from_pretrained(folder, ["car", "rider", "Motorcycle"]).decoder.class_heads[-1]
    assert torch.equal(head.weight[[0, 2]], peer.model.decoder.class_embed[-1].weight[[2, 1]])
    assert head.bias[1].sigmoid().item() == pytest.approx(0.01)


def test_missing_and_left_over_tensors_are_errors(hub_model, tmp_path):
    state = load_file(hub_model[1] / "model.safetensors")
    state["model.extra"] = state.pop("model.enc_output.0.bias")
    save_file(state, tmp_path / "model.safetensors")
    config = json.loads((hub_model[1] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"1 missing \(decoder.propose.0.bias.*1 left over \(extra"):
        RTDETR.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"decoder_method": "discrete"}))
    with pytest.raises(ValueError, match="discrete"):
        RTDETR.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet18", "tiny"),
        ("resnet18d", "r18"),
        ("resnet34d", "r34"),
        ("resnet50d", "r50"),
        ("resnet101d", "r101"),
        ("hgnetv2_b4", "l"),
        ("hgnetv2_b5", "x"),
    ],
)
@torch.no_grad()
def test_timm(tmp_path, name, size):
    import timm

    peer = randomise(timm.create_model(name))
    timm.models._hub.save_for_hf(peer, tmp_path, safe_serialization=True)
    image = picture()
    mean, std = (torch.tensor(peer.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = peer.forward_intermediates((image - mean) / std, intermediates_only=True)[-3:]
    ours = RTDETR.from_pretrained(tmp_path, ["car"], size).eval().backbone(image)
    assert model_name(weights.read(str(tmp_path))) == size
    for a, b in zip(ours, expected, strict=True):
        assert (a - b).abs().max() < 1e-3 * b.std()


@pytest.mark.parametrize("size", ["l", "x"])
@torch.no_grad()
def test_ultralytics(tmp_path, monkeypatch, size):
    monkeypatch.setattr(Image, "open", Image.open)  # importing it replaces this, which other tests use
    from ultralytics import RTDETR as Peer

    peer = Peer(f"rtdetr-{size}.yaml")
    randomise(peer.model, gain=1.3).half().float()  # its files hold half precision
    peer.ckpt, peer.model.names = {}, {i: str(i) for i in range(80)}  # as in its files from before March 2024
    peer.save(tmp_path / "peer.pt")
    image = picture()
    _, (boxes, logits, *_) = peer.model.eval()(image)
    model = RTDETR.from_pretrained(tmp_path / "peer.pt").eval()
    assert model.eps == 1e-3 and model.classes[:3] == ["person", "bicycle", "car"]
    assert_same_set(model(image), logits[-1, 0], boxes[-1, 0])
    if size == "l":
        code = (
            "import sys; sys.modules['ultralytics'] = None; import rtdetr; rtdetr.RTDETR.from_pretrained(sys.argv[1])"
        )
        subprocess.run([sys.executable, "-c", code, tmp_path / "peer.pt"], cwd=ROOT, check=True)


def test_pickled_code_never_runs(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"payload": Writes()}, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=re.escape("w.pt")):
        RTDETR.from_pretrained(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_weights_that_cannot_be_had_are_errors(tmp_path):
    with pytest.raises(FileNotFoundError):
        RTDETR.from_pretrained("runs/absent.pt")
    for name in ("w.pt", "w.safetensors"):
        (tmp_path / name).write_bytes(b"<html>Not found</html>")
        with pytest.raises(ValueError, match="damaged"):
            RTDETR.from_pretrained(tmp_path / name)


@torch.no_grad()
def test_dinov2_on_its_real_weights():
    from transformers import Dinov2Model

    download("facebook/dinov2-small")
    found, theirs = weights.read("facebook/dinov2-small"), Dinov2Model.from_pretrained("facebook/dinov2-small")
    backbone, image = RTDETR.from_weights(found, ["a"], model_name(found)).backbone, picture()[..., :64, :96]
    pixels = torch.nn.functional.interpolate(image, (56, 84), mode="bilinear")
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    hidden = theirs(pixels, output_hidden_states=True).hidden_states
    expected = torch.cat([theirs.layernorm(hidden[block]) for block in (9, 12)], -1)[:, 1:]
    maps = backbone(image)
    assert [x.shape[-2:] for x in maps] == [(8, 12), (4, 6), (2, 3)]
    torch.testing.assert_close(maps[1].flatten(2).mT, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("size", "width", "depth"), [("dino-b", 768, 12), ("dino-l", 1024, 24)])
def test_the_larger_dinov2s_have_the_same_tensors(size, width, depth):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=width, num_hidden_layers=depth, num_attention_heads=width // 64, image_size=518)
    with torch.device("meta"):
        theirs, ours = Dinov2Model(config), RTDETR(size, ["a"]).backbone.vit
    assert sum(p.numel() for p in ours.parameters()) == sum(p.numel() for p in theirs.parameters()) - width  # its mask


def test_the_hub_stands_in_for_the_authors_download(tmp_path, monkeypatch):
    served = {"config.json": b"{}", "preprocessor_config.json": b"{}", "model.safetensors": b"weights"}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            folder, _, name = self.path.rpartition("/")
            self.body = served.get(name) if folder.startswith("/PekingU/rtdetr_v2_r50vd/resolve/") else None
            self.send_response(200 if self.body else 404)
            tag = sha1(name.encode()).hexdigest()
            for header in {"X-Repo-Commit": "0" * 40, "ETag": tag, "Content-Length": len(self.body or b"")}.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body or b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        local = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        monkeypatch.setattr(weights, "RELEASES", f"{local}/releases/")
        download = partial(huggingface_hub.hf_hub_download, endpoint=local, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        file = weights.download("r50")
        assert file.read_bytes() == b"weights" and file.with_name("config.json").exists()
        for size in ("r18", "l"):  # one that this hub lacks, and one that has no copy there
            with pytest.raises(OSError, match=f"cannot download {local}/releases/.*give its path"):
                weights.download(size)
        server.shutdown()
