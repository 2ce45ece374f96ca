import pytest
import torch

import fusedet
from fusedet.training.newton_schulz import orthogonalise
from fusedet.training.optimizers import build_optimizers
from fusedet.training.recipes import get_recipe
from fusedet.training.settings import Settings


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
    assert Settings("paper", batch=2, accumulate=2).recipe_for("trimodal-b1").peak_lr == 0.005
    assert Settings("paper", batch=2, lr=0.1).recipe_for("trimodal-b1").peak_lr == 0.1


@pytest.mark.parametrize("shape", [(16, 144), (64, 16)])
def test_muons_update_is_near_the_gradients_orthogonal_factor(shape):
    gradient = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
    in_basis = (u.mT @ orthogonalise(gradient) @ vh.mT)[0]
    assert in_basis.diag().min() > 0.6 and in_basis.diag().max() < 1.25
    torch.testing.assert_close(in_basis, in_basis.diag().diag(), atol=1e-4, rtol=0)
