from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms, complete_box_iou_loss

import fusedet
from fusedet.batch import Batch
from fusedet.boxes import ciou_loss
from fusedet.nets.heads.anchor_loss import anchor_loss, fitting_anchors, nearest_cells
from fusedet.nets.heads.anchors import AnchorHead, anchors_for
from fusedet.nets.heads.nms import suppress

STRIDES = (8, 16, 32)


@pytest.fixture(params=["cmee-n", "trimodal-b0"])
def model(request):
    model = fusedet.create_model(request.param, 2, size=64).eval().requires_grad_(False)
    model.score_threshold, model.max_detections = 0.0, 20
    if request.param == "trimodal-b0":
        model.rpn._post_nms_top_n["testing"] = 50
    return model


def test_boxes_lie_in_each_images_own_pixels_whatever_its_batch(model):
    images = [torch.rand(5, height, width) for height, width in [(45, 200), (301, 91), (1, 1), (45, 200)]]
    for image, found in zip(images, model(images)):
        height, width = image.shape[1:]
        assert found["boxes"].shape == (20, 4)
        assert (found["boxes"] >= 0).all() and (found["boxes"] <= torch.tensor([width, height] * 2)).all()
        assert found["boxes"][:, 2].max() > width / 4
        assert set(found["labels"].tolist()) <= {0, 1}
        torch.testing.assert_close(found["scores"], model([image])[0]["scores"])
    assert model([]) == []


def test_targets_are_scaled_with_their_image(model, batch):
    images, targets = torch.full((2, 5, 64, 64), 0.25), batch[1]
    doubled = [target | {"boxes": 2 * target["boxes"]} for target in targets]
    torch.manual_seed(0)
    expected = model.train()(images, targets)
    torch.manual_seed(0)
    torch.testing.assert_close(model(torch.full((2, 5, 128, 128), 0.25), doubled), expected)


def test_background_frames_and_empty_boxes_give_finite_losses(model, batch):
    point = {"boxes": torch.tensor([[5.0, 5, 5, 5]]), "labels": torch.tensor([0])}
    assert all(loss.isfinite() for loss in model.train()(batch[0], [point, batch[1][1]]).values())


def test_autocast_does_not_round_the_boxes(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        boxes = model(batch[0])[0]["boxes"]
    assert not torch.equal(boxes, boxes.bfloat16().float())


def test_trimodal_frames_keep_their_size():
    batch, sizes = fusedet.create_model("trimodal-b0", 1).prepare([torch.rand(5, 301, 391)])
    assert batch.shape == (1, 5, 320, 416) and sizes == [(301, 391)]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.rand(1, 3, 64, 64), "reads rgb, event.*got 3"),
        (torch.rand(1, 4, 64, 64), "reads rgb, event.*got 4"),
        (torch.rand(5, 64, 64), "batch or a list"),
        (torch.zeros(1, 5, 64, 64, dtype=torch.uint8), "float"),
        (torch.full((1, 5, 64, 64), 255.0), r"in \[0, 1\], got 255"),
        (torch.full((1, 5, 64, 64), -2.0), r"in \[0, 1\], got -2"),
        (torch.full((1, 5, 64, 64), torch.nan), r"in \[0, 1\], got nan"),
    ],
)
def test_wrong_images_are_refused(images, message):
    with pytest.raises(ValueError, match=message):
        fusedet.create_model("cmee-n", 2, modalities="rgb,event", width=1 / 16).eval()(images)


def test_the_network_and_its_loss_never_read_a_value_back_to_the_host(batch):
    boxes = Batch.of(torch.empty(2, 4, 64, 96), batch[1], [(64, 96)] * 2)
    with torch.device("meta"):  # which has no values to read
        model = fusedet.create_model("cmee-n", 2)
    on_meta = Batch(*(x.to("meta") for x in boxes.tensors), boxes.sizes)
    sum(model.losses(model.features(on_meta.pixels), on_meta).values()).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_label_that_is_no_class_is_refused(model, batch):
    with pytest.raises(ValueError, match="from 0 to 1, got 2"):
        model.train()(batch[0], [batch[1][0] | {"labels": torch.tensor([0, 2])}, batch[1][1]])


def test_every_box_gets_an_anchor():
    boxes = torch.tensor([[0.0, 0, 1, 1], [0, 0, 1280, 1280], [0, 500, 1280, 502], [1279, 1279, 1280, 1280]])
    _, near, _ = nearest_cells(boxes[:, None, None, None], torch.tensor(STRIDES)[:, None, None, None], 1280, 1280)
    assert (fitting_anchors(boxes, anchors_for(3))[..., None] & near).flatten(1).any(dim=1).all()


def test_ciou_and_its_gradient_are_torchvisions():
    corners = 50 * torch.rand(2, 200, 2, dtype=torch.float64)
    found, wanted = torch.cat([corners, corners + 1 + 40 * torch.rand_like(corners)], dim=2).requires_grad_()
    ours, theirs = ciou_loss(found, wanted), complete_box_iou_loss(found, wanted)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), found) for loss in (ours, theirs)))


def test_the_loss_keeps_its_value_whatever_the_padding(batch):
    generator = torch.Generator().manual_seed(0)
    levels = [torch.randn(2, 64 // s, 96 // s, 3, 7, generator=generator) for s in STRIDES]
    tight = Batch.of(torch.empty(2, 4, 64, 96), batch[1], [(64, 96)] * 2)
    for padded in (tight, tight.with_slots(64)):
        terms = anchor_loss(levels, anchors_for(3), padded, "focal")
        assert [term.item() for term in terms.values()] == pytest.approx([4.506114, 34.46162, 1.709916], rel=1e-5)


@pytest.mark.parametrize(("threshold", "limit"), [(0.0, 300), (0.0, 5000), (0.9, 300), (1.0, 300)])
def test_batched_nms_is_each_images_own_over_all_candidates(threshold, limit):
    corners = 60 * torch.rand(3, 2000, 2)
    boxes = torch.cat([corners, corners + 25 + 10 * torch.rand_like(corners)], dim=2)
    scores = (torch.randperm(3 * 2000 * 3).view(3, 2000, 3) + 1) / 20_000
    for found, own, own_scores in zip(suppress(boxes, scores, (100, 100), threshold, 0.4, limit), boxes, scores):
        anchors, labels = (own_scores > threshold).nonzero().T
        kept = batched_nms(own[anchors], own_scores[anchors, labels], labels, 0.4)[:limit]
        assert torch.equal(found["boxes"], own[anchors[kept]]) and torch.equal(found["labels"], labels[kept])


@pytest.mark.parametrize("kind", ["aligned", "focal"])
def test_outputs_that_minimise_the_loss_decode_to_the_targets(kind):
    head = AnchorHead([8, 8, 8], num_classes=2)
    levels = [level.detach().requires_grad_() for level in head([torch.zeros(2, 8, 64 // s, 96 // s) for s in STRIDES])]
    targets = [
        {"boxes": torch.tensor([[5.0, 8, 17, 40], [40, 20, 90, 60]]), "labels": torch.tensor([0, 1])},
        {"boxes": torch.tensor([[70.0, 3, 92, 15]]), "labels": torch.tensor([1])},
    ]
    batch = Batch.of(torch.zeros(2, 4, 64, 96), targets, [(64, 96)] * 2)
    optimizer = torch.optim.Adam(levels, 0.1, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.zero_grad()
        sum(anchor_loss(levels, head.anchors, batch, kind).values()).backward()
        optimizer.step()
        schedule.step()
    for found, target in zip(suppress(*head.decode(levels), (64, 96), 0.5, 0.5, 300), targets):
        order = found["labels"].argsort()
        assert torch.equal(found["labels"][order], target["labels"])
        torch.testing.assert_close(found["boxes"][order], target["boxes"], atol=0.5, rtol=0)


@pytest.mark.parametrize(
    "images",
    [None, "frame.png", Path("frame.png"), np.zeros((1, 4, 32, 32)), [np.zeros((4, 32, 32))], [Image.new("L", (9, 9))]],
)
def test_what_is_not_a_tensor_gets_a_message(images):
    with pytest.raises(ValueError, match=r"fusedet\.predict"):
        fusedet.create_model("cmee-n", 1, width=1 / 64, fusion="add").eval()(images)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({"boxes": torch.zeros(1, 4)}, "a list with a dict for each image"),
        ([{"boxes": [[0, 0, 9, 9]], "labels": [0]}], 'tensors "boxes" and "labels"'),
        ([{"boxes": torch.zeros(1, 5), "labels": torch.tensor([0])}], r"must be \(1, 4\) for 1 labels"),
    ],
)
def test_malformed_targets_get_a_message(targets, message):
    with pytest.raises(ValueError, match=message):
        fusedet.create_model("cmee-n", 1, width=1 / 64, fusion="add")(torch.zeros(1, 4, 32, 32), targets)


@pytest.mark.parametrize(("name", "channels"), [("cmee-n", 4), ("trimodal-b0", 5)])
def test_one_stream_takes_all_the_channels(name, channels):
    with torch.device("meta"):
        model = fusedet.create_model(name, 1, streams=1)
    stem = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    assert stem.in_channels == channels and not model.fusions
    assert len(model.features(torch.empty(2, channels, 64, 64, device="meta"))) >= 3
