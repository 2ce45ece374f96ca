"""The oriented head and its loss."""

import math

import pytest
import torch

from fusedet import create_model
from fusedet.batch import Batch
from fusedet.boxes import enclosing, from_rows, iou, rows_of
from fusedet.nets.heads.anchor_loss import anchor_loss
from fusedet.nets.heads.anchors import STRIDES, AnchorHead
from fusedet.nets.heads.nms import suppress
from fusedet.training.transfer import transfer

SIZE = 64, 96


def rectangle(x, y, width, height, degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    upright = torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]]) * torch.tensor([width, height]) / 2
    return upright @ torch.tensor([[cos, sin], [-sin, cos]]) + torch.tensor([x, y])


def batch_of(*images):
    """Each image's boxes, of the classes 0, 1, ..."""
    targets = [from_rows(torch.stack(own).flatten(1)) | {"labels": torch.arange(len(own))} for own in images]
    return Batch.of(torch.zeros(len(images), 4, *SIZE), targets, [SIZE] * len(images))


def head_and_outputs(images, levels=3):
    torch.manual_seed(0)
    head = AnchorHead([8] * levels, num_classes=2, oriented=True)
    maps = [10 * torch.randn(images, 8, SIZE[0] // stride, SIZE[1] // stride) for stride in STRIDES[:levels]]
    return head, [level.detach().requires_grad_() for level in head(maps)]


def loss_and_gradient(corners):
    head, levels = head_and_outputs(1)
    loss = sum(anchor_loss(levels, head.anchors, batch_of([corners])).values())
    return loss.item(), torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, levels)])


@pytest.mark.parametrize("sides", [(30, 11), (20, 20)])
def test_the_loss_is_the_same_from_any_corner_and_either_way_round(sides):
    corners = rectangle(41, 29, *sides, 25)
    loss, gradient = loss_and_gradient(corners)
    for other in (corners.roll(1, 0), corners.roll(2, 0), corners.flip(0), corners.flip(0).roll(1, 0)):
        other_loss, other_gradient = loss_and_gradient(other)
        assert other_loss == pytest.approx(loss, rel=1e-5)
        torch.testing.assert_close(other_gradient, gradient, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("sides", [(30, 11), (20, 20.2)])
@pytest.mark.parametrize("degrees", [-90, -45, 0, 45, 90, 180])
def test_the_loss_has_no_jump_where_an_angle_could_wrap(sides, degrees):
    before, after = (loss_and_gradient(rectangle(41, 29, *sides, degrees + step))[0] for step in (-0.01, 0.01))
    assert after == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize("levels", [3, 4])
def test_outputs_that_minimise_the_loss_decode_to_the_targets_even_for_squares(levels):
    images = [
        [rectangle(25, 30, 36, 12, 89.5), rectangle(65, 30, 24, 24, 30)],
        [rectangle(30, 30, 20, 21, -44.5), rectangle(70, 35, 8, 40, 135)],
    ]
    batch, (head, outputs) = batch_of(*images), head_and_outputs(2, levels)
    optimizer = torch.optim.Adam(outputs, 0.1, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        optimizer.zero_grad()
        sum(anchor_loss(outputs, head.anchors, batch).values()).backward()
        optimizer.step()
        schedule.step()
    for found, wanted in zip(suppress(*head.decode(outputs), SIZE, 0.5, 0.5, 300), batch.boxes):
        assert sorted(found["labels"].tolist()) == [0, 1]
        assert iou(rows_of(found), wanted[found["labels"]]).diagonal().min() > 0.98  # a square 2 degrees off has 0.97


def test_the_loss_has_fixed_shapes_and_ignores_empty_slots():
    batch, (head, levels) = batch_of([rectangle(41, 29, 30, 11, 25)]), head_and_outputs(1)
    tight, roomy = (anchor_loss(levels, head.anchors, each) for each in (batch, batch.with_slots(64)))
    torch.testing.assert_close(tight, roomy)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(sum(roomy.values()), levels))
    on_meta = Batch(*(x.to("meta") for x in batch.tensors), batch.sizes)  # where no value can be read
    sum(anchor_loss([level.to("meta") for level in levels], head.anchors.to("meta"), on_meta).values())


@pytest.mark.parametrize("options", [{}, {"fusion": "mage-bite", "stages": (1, 2, 3, 4)}, {"streams": 1}])
def test_a_model_trains_on_corners_and_predicts_them_in_the_images_own_pixels(options):
    model = create_model("cmee-n", 2, boxes="oriented", size=64, width=1 / 16, **options)
    images, corners = torch.rand(2, 4, 96, 128), rectangle(60, 40, 50, 20, 30)[None]
    targets = [{"corners": corners[:count], "labels": torch.ones(count).long()} for count in (1, 0)]
    assert torch.equal(model.batch(list(images), targets).boxes[0, 0], corners.flatten() / 2)
    sum(model(images, targets).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    model.eval().max_detections = 20
    found = model(images)[0]
    assert found["corners"].shape == (20, 4, 2) and torch.equal(found["boxes"], enclosing(rows_of(found)))
    assert not any(values.requires_grad for values in found.values())


def test_horizontal_weights_start_an_oriented_model_with_the_same_boxes():
    earlier, later = (create_model("cmee-n", 2, width=1 / 16, boxes=kind) for kind in ("horizontal", "oriented"))
    assert all(key.startswith("head.turns.") for key in transfer(later, earlier.state_dict(), earlier.classes))
    pixels = torch.randn(1, 4, 64, 64)
    (boxes, scores), (corners, own_scores) = (model.eval().decode(pixels) for model in (earlier, later))
    torch.testing.assert_close(own_scores, scores)
    assert iou(boxes[0], corners[0]).diagonal().min() > 0.97


def test_a_level_at_stride_4_adds_its_own_layers_and_changes_no_other():
    options = {"width": 1 / 16, "modalities": ("thermal",)}
    earlier, later = create_model("cmee-n", 2, **options), create_model("cmee-n", 2, stages="1,2,3,4", **options)
    earlier.head.anchors *= 1.5
    transfer(later, earlier.state_dict(), earlier.classes)
    pixels = torch.randn(1, 1, 64, 64)
    for own, finer in zip(earlier.eval().decode(pixels), later.eval().decode(pixels)):
        assert finer.shape[1] == own.shape[1] + 16 * 16 * 3
        torch.testing.assert_close(finer[:, : own.shape[1]], own)
