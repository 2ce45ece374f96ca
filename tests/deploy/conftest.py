import pytest
import torch
from typer.testing import CliRunner

from fusedet import create_model, open_dataset, save_model
from fusedet.commands import app
from fusedet.data.synthetic import CLASSES, generate
from fusedet.nets.detector import Detector


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Four val pairs of 90x60, which is a multiple of neither 32 nor 5 once scaled."""
    return generate(tmp_path_factory.mktemp("pairs"), train=4, val=4, size=90)


@pytest.fixture(scope="session")
def stacks(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("stacks"), train=2, val=2, size=90, event=True)


@pytest.fixture(scope="session")
def make_run(tmp_path_factory, pairs):
    """Untrained models, but with scores that depend on the image and are far enough apart not to tie."""

    def make(name, **options):
        torch.manual_seed(0)
        model = create_model(name, classes=CLASSES, **options)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():
            if name.startswith("cmee"):
                for predictor in model.head.predictors:
                    predictor.weight.normal_(std=0.03)
                    predictor.bias.zero_()
                model.features(model.normalise(torch.rand(4, len(model.config.channels), 96, 128)))
                if "event" not in model.modalities:
                    model.features(model.prepare([model.pick_channels(i) for i, _ in open_dataset(pairs, "val")])[0])
        folder = tmp_path_factory.mktemp("run")
        save_model(model, folder / "weights.safetensors")
        return folder

    return make


@pytest.fixture(scope="session")
def run(make_run):
    return make_run("cmee-n", size=120, width=1 / 8)


@pytest.fixture
def fed(monkeypatch):
    """The images that any detector is given."""
    images, forward = [], Detector.forward
    monkeypatch.setattr(Detector, "forward", lambda model, given: images.extend(given) or forward(model, given))
    return images


@pytest.fixture(scope="session")
def fusedet():
    """Runs the command line and returns what it prints. A refusal comes out as its exception."""

    def invoke(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return invoke
