import inspect
import json

import pytest
import torch
import yaml

import fusedet
from fusedet.commands.train import command
from fusedet.training.augment.draw import Augmentation
from fusedet.training.newton_schulz import orthogonalise
from fusedet.training.optimizers import build_optimizers
from fusedet.training.recipe_options import RECIPE_OPTIONS
from fusedet.training.recipes import Recipe, get_recipe
from fusedet.training.settings import split_options


def recipe_of(model="cmee-n", **options):
    return split_options(options)[0].recipe_for(model)


@pytest.mark.parametrize("model", ["cmee-n", "trimodal-b0"])
@pytest.mark.parametrize("name", ["default", "paper"])
def test_every_recipe_warms_up_decays_and_trains_every_parameter(model, name):
    recipe = get_recipe(name, model)
    factors = [recipe.lr_factor(step, 10_000) for step in range(10_000)]
    assert 0 < factors[0] < 0.05 and max(factors) > 0.98 and 0 < factors[-1] < 0.01

    detector = fusedet.create_model(model, 2)
    optimizers, _ = build_optimizers(detector, recipe, False, torch.float32)
    optimised = [weight for each in optimizers for weight in each.weights]
    assert sorted(map(id, optimised)) == sorted(map(id, detector.parameters()))


def test_the_papers_recipes():
    cmee, trimodal = get_recipe("paper", "cmee-s"), get_recipe("paper", "trimodal-b1")
    assert (cmee.optimizer, cmee.peak_lr, cmee.epochs) == ("sgd", 0.01, 300)
    assert (trimodal.peak_lr, trimodal.weight_decay, trimodal.warmup_steps, trimodal.epochs) == (0.02, 1e-4, 500, 15)
    assert get_recipe("trimodal-paper", "cmee-n") == trimodal
    assert recipe_of("trimodal-b1", recipe="paper", batch=2, accumulate=2).peak_lr == 0.005
    assert recipe_of("trimodal-b1", recipe="paper", batch=2, lr=0.1).peak_lr == 0.1
    assert cmee.augmentation == Augmentation(mosaic=1.0, scale=(0.6, 1.6), colour=0.4, flip=0.5)
    assert trimodal.augmentation == Augmentation() and get_recipe("paper", "cmee-s", "oriented") == cmee


def test_every_field_is_a_keyword_a_flag_and_a_line_of_a_file(tmp_path):
    own = {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.0, "epochs": 10, "batch": 2, "warmup_steps": 0}
    own |= {"momentum": 0.8, "accumulate": 3, "max_steps": 7, "lr_batch": 12, "adam_lr_ratio": 0.5, "decay": "constant"}
    own |= {"pretrained_lr_ratio": 0.3, "ema": 0.0, "clip_norm": None, "rois": 9, "freeze": ("neck",), "patience": 4}
    drawn = {"mosaic": 0.5, "scale": (1.0, 2.0), "colour": 0.1, "flip": 0.0, "vertical_flip": 0.2, "calm_share": 0.3}
    drawn |= {"rotate": 1.0, "max_angle": 10.0, "hide_sensor": 0.0, "rgb_shift": 0.1, "aim": 0.2}
    assert {*own, *drawn, "augmentation"} == set(RECIPE_OPTIONS)
    assert {*own, *drawn} < set(inspect.signature(command).parameters)
    (tmp_path / "flat.yaml").write_text(json.dumps(own | drawn))
    (tmp_path / "nested.yml").write_text(yaml.safe_dump(own | {"augmentation": drawn}))
    expected = Recipe(**own, augmentation=Augmentation(**drawn))
    assert recipe_of(**own, **drawn) == recipe_of(**own, augmentation=Augmentation(**drawn)) == expected
    assert recipe_of(recipe=tmp_path / "flat.yaml") == recipe_of(recipe=tmp_path / "nested.yml") == expected
    assert [expected.lr_factor(step, 9) for step in (0, 8)] == [1, 1] and expected.peak_lr == 5e-4


def test_a_file_changes_its_base_and_a_keyword_changes_the_file(tmp_path):
    text = "# mine\r\nbase: paper\r\nlr: 1e-3\r\nepochs: 010\r\nwarmup-steps: '5'\r\nbatch: 6\r\nscale: 0.5, 2\r\n"
    (tmp_path / "mine.YAML").write_bytes(text.encode("utf-8-sig"))
    recipe = recipe_of(recipe=str(tmp_path / "mine.YAML"), batch=3, epochs=None, vertical_flips=True)
    assert (recipe.optimizer, recipe.lr, recipe.epochs, recipe.warmup_steps, recipe.batch) == ("sgd", 1e-3, 10, 5, 3)
    assert (recipe.augmentation.scale, recipe.augmentation.vertical_flip) == ((0.5, 2), 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mosiac: 1", "mine.yaml: unknown option 'mosiac'; did you mean mosaic"),
        ("augmentation: {lr: 1}", "unknown option 'lr'"),
        ("lr: 0,01", "mine.yaml: lr must be a number.*'0,01'"),
        ("epochs: 1.5", "epochs must be a whole number"),
        ("epochs:", "epochs must be a number"),
        ("epochs = 3", "no options found"),
        ("flip: 50", "flip must be from 0 to 1"),
        ("scale: 0.5", "scale must be the least and the greatest zoom"),
        ("base: trimodal-paper\nmosaic: 1", "needs a scale"),
        ("optimizer: adam", "choose from muon, adamw, sgd"),
        ("ema: 1", "ema must be 0 or more and below 1"),
    ],
)
def test_a_wrong_recipe_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        recipe_of(recipe=tmp_path / "mine.yaml")


@pytest.mark.parametrize("shape", [(16, 144), (64, 16)])
def test_muons_update_is_near_the_gradients_orthogonal_factor(shape):
    gradient = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
    in_basis = (u.mT @ orthogonalise(gradient) @ vh.mT)[0]
    assert in_basis.diag().min() > 0.6 and in_basis.diag().max() < 1.25
    torch.testing.assert_close(in_basis, in_basis.diag().diag(), atol=1e-4, rtol=0)
