from copy import deepcopy
from dataclasses import replace

import pytest
import torch

import fusedet
from fusedet.training import newton_schulz
from fusedet.training.processes import Processes
from fusedet.training.recipes import get_recipe
from fusedet.training.state import TrainState
from fusedet.training.step import Step


def step_of(name="default", amp=None, double_3x3=None, **changes):
    model = fusedet.create_model("cmee-n", 2, size=64, width=1 / 16, stages="3", double_3x3=double_3x3)
    model.to(memory_format=torch.channels_last)
    recipe = replace(get_recipe(name, "cmee-n"), **changes)
    return Step(TrainState(model, recipe, amp), Processes(torch.device("cpu")))


def gradients_of(step):
    return {name: grad for each in step.state.optimizers for name, grad in zip(each.names, each.grads)}


class MuonOneByOne(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for weight in group["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight)).lerp_(weight.grad, 0.2)
            matrix = weight.grad.lerp(velocity, 0.8).flatten(1)
            update = newton_schulz.orthogonalise(matrix[None])[0] * max(1, len(matrix) / matrix.shape[1]) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view(weight.shape), alpha=group["lr"])


@pytest.mark.parametrize("name", ["default", "paper"])
def test_the_flat_update_is_that_of_each_weight_alone(name):
    step = step_of(name)
    recipe, twin = step.state.recipe, deepcopy(step.model)
    rules = []
    for key, weight in twin.named_parameters():
        decay = recipe.weight_decay * (weight.ndim > 1)
        if name == "paper":
            rules.append(torch.optim.SGD([weight], 0.01, momentum=0.9, weight_decay=decay))
        elif weight.ndim > 1 and min(weight.shape[:2]) >= 8 and not key.startswith("head."):
            rules.append(MuonOneByOne([weight], {"lr": 0.02, "weight_decay": decay}))
        else:
            rules.append(torch.optim.AdamW([weight], 0.01, (0.8, 0.99), weight_decay=decay))
    for factor in (0.3, 1.0, 0.6):
        grads = gradients_of(step)
        for key, weight in twin.named_parameters():
            weight.grad = grads[key].normal_().clone()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), recipe.clip_norm or torch.inf)
        for rule in rules:
            rule.param_groups[0]["lr"] = rule.defaults["lr"] * factor
            rule.step()
        step.schedule(factor)
        step.update()
    torch.testing.assert_close(step.model.state_dict(), twin.state_dict(), atol=1e-6, rtol=1e-6)
    assert not step.state.grad.any()


@pytest.mark.parametrize("name", ["default", "paper"])
def test_a_float16_overflow_changes_nothing_but_the_scale(name):
    step = step_of(name, torch.float16)
    step.schedule(1.0)
    for overflows in (True, False, True):
        watched = [*step.model.parameters(), *step.state.tensors()["optimiser state"]]
        before = deepcopy(watched)
        step.state.grad.normal_()[5] = torch.inf if overflows else 0
        step.update()
        assert all(map(torch.equal, watched, before)) == overflows
    assert step.state.loss_scale == 2**14 and step.state.is_finite()


def test_accumulated_batches_give_their_mean_gradient_and_the_average_lags(data):
    images, targets = zip(*(fusedet.open_dataset(data, "train")[index] for index in range(4)))
    halves, step = [(images[:2], targets[:2]), (images[2:], targets[2:])], step_of(accumulate=2)
    weight = step.model.head.predictors[0].weight
    expected = sum(torch.autograd.grad(sum(step.model(*half).values()), weight)[0] for half in halves) / 2
    for half in halves:
        step.add_gradients(step.model.batch(*half))
    torch.testing.assert_close(gradients_of(step)["head.predictors.0.weight"], expected)

    before = weight.detach().clone()
    step.schedule(1.0)
    step.update()
    assert not torch.equal(weight, before)
    torch.testing.assert_close(step.state.average.head.predictors[0].weight, 0.1 * before + 0.9 * weight)
