import pytest
import torch

import fusedet
from fusedet.nets.heads.anchor_loss import anchor_loss, fitting_anchors, match
from fusedet.nets.heads.anchors import ANCHORS, STRIDES, AnchorHead, suppress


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
    ],
)
def test_wrong_images_are_refused(images, message):
    with pytest.raises(ValueError, match=message):
        fusedet.create_model("cmee-n", 2, modalities="rgb,event", width=1 / 16).eval()(images)


def test_the_network_never_reads_a_value_back_to_the_host():
    with torch.device("meta"):  # which has no values to read
        model = fusedet.create_model("cmee-n", 2)
        sum(level.sum() for level in model.network(torch.rand(2, 4, 64, 96))).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_every_box_gets_an_anchor():
    boxes = torch.tensor([[0.0, 0, 1, 1], [0, 0, 1280, 1280], [0, 500, 1280, 502], [1279, 1279, 1280, 1280]])
    fits = fitting_anchors(boxes, torch.tensor(ANCHORS))
    matched = [match(boxes, fits[:, level], s, 1280 // s, 1280 // s)[0] for level, s in enumerate(STRIDES)]
    assert torch.cat(matched).unique().tolist() == [0, 1, 2, 3]


def test_outputs_that_minimise_the_loss_decode_to_the_targets():
    head = AnchorHead([8, 8, 8], num_classes=2)
    levels = [level.detach().requires_grad_() for level in head([torch.zeros(2, 8, 64 // s, 96 // s) for s in STRIDES])]
    targets = [
        {"boxes": torch.tensor([[5.0, 8, 17, 40], [40, 20, 90, 60]]), "labels": torch.tensor([0, 1])},
        {"boxes": torch.tensor([[70.0, 3, 92, 15]]), "labels": torch.tensor([1])},
    ]
    optimizer = torch.optim.Adam(levels, 0.1, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.zero_grad()
        sum(anchor_loss(levels, head.anchors, targets).values()).backward()
        optimizer.step()
        schedule.step()
    for boxes, scores, target in zip(*head.decode(levels), targets):
        found = suppress(boxes, scores, (64, 96), 0.5, 0.5, 300)
        order = found["labels"].argsort()
        assert torch.equal(found["labels"][order], target["labels"])
        torch.testing.assert_close(found["boxes"][order], target["boxes"], atol=0.5, rtol=0)
