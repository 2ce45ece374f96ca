import pytest
import torch

import fusedet
from fusedet.batch import Batch
from fusedet.nets.heads import aligned
from fusedet.nets.heads.anchor_loss import anchor_loss
from fusedet.nets.heads.anchors import STRIDES, anchors_for

SIZE = 64, 96


def batch_of(*boxes):
    target = {"boxes": torch.tensor(boxes).view(-1, 4), "labels": torch.zeros(len(boxes), dtype=torch.long)}
    return Batch.of(torch.zeros(1, 4, *SIZE), [target], [SIZE])


def outputs(scale=1.0):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, SIZE[0] // stride, SIZE[1] // stride, 3, 7) for stride in STRIDES[:3]]
    return [(scale * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes]


def test_the_loss_sees_the_scores_that_prediction_gives():
    raw = 5 * torch.randn(100, 7, dtype=torch.float64)
    torch.testing.assert_close(aligned.score_logits(raw, 2).sigmoid(), raw[:, 4:5].sigmoid() * raw[:, 5:].sigmoid())


def test_a_confident_mistake_keeps_its_gradient():
    levels = [torch.full_like(level, 60.0).requires_grad_() for level in outputs()]
    anchor_loss(levels, anchors_for(3), batch_of())["score"].backward()
    assert all((level.grad[..., 4:] > 0.1).all() for level in levels)


@pytest.mark.parametrize("boxes", [(), ([10.0, 10, 11, 11],), ([0.0, 0, 96, 64], [0.0, 0, 96, 64])])
@pytest.mark.parametrize("scale", [0.0, 1.0, 100.0])
def test_the_loss_is_finite_and_ignores_empty_slots(boxes, scale):
    batch, levels = batch_of(*boxes), outputs(scale)
    tight, roomy = (anchor_loss(levels, anchors_for(3), each) for each in (batch, batch.with_slots(64)))
    torch.testing.assert_close(tight, roomy)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(sum(roomy.values()), levels))


def test_an_anchor_goes_to_the_box_that_it_fits_best_but_no_box_is_left_without():
    places = torch.tensor([[0, 1, 1, 2, 0, 2, 1, 0]])
    misfit = torch.tensor([0.5, 0.4, 0.3, 1.2, 0.6, 1.3, 0.0, 0.0]).view(1, 4, 1, 1, 2)
    kept = aligned.uncontested(misfit > 0, misfit, places, 3)
    assert kept.view(4, 2).tolist() == [[True, False], [True, True], [True, False], [False, False]]


def test_a_lone_box_weighs_less_among_more_empty_frames():
    [box], empty = batch_of([10.0, 10, 30, 40]).boxes[:, :1], {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    terms = []
    for frames in (4, 8):
        targets = [{"boxes": box, "labels": torch.tensor([0])}] + [empty] * (frames - 1)
        batch = Batch.of(torch.zeros(frames, 4, *SIZE), targets, [SIZE] * frames)
        terms.append(anchor_loss([x.expand(frames, -1, -1, -1, -1) for x in outputs()], anchors_for(3), batch)["box"])
    torch.testing.assert_close(terms[0], 2 * terms[1])


def test_a_boxs_best_match_should_score_its_fit_and_the_others_less():
    fit, mask = torch.tensor([0.79, 0.39, 0.79, 0.0]).view(1, 1, 1, 1, 4), torch.arange(4).view(1, 1, 1, 1, 4) < 3
    scores = torch.tensor([0.8, 0.8, 0.2, 0.9]).view_as(fit)
    share = aligned.shares(mask, fit, scores.logit())
    assert share.flatten().tolist() == pytest.approx([1, 1 / 8, 1 / 2, 0])
    logits = torch.zeros(1, 4, 2, requires_grad=True)
    aligned.score_loss(logits, share, fit, torch.tensor([0.0, 1]), torch.arange(4)[None]).backward()
    targets = 0.5 - logits.grad[0]
    torch.testing.assert_close(targets, torch.tensor([[0, 0.79], [0, 0.79 / 8], [0, 0.79 / 2], [0, 0]]))


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({}, ["box", "score"]),
        ({"aligned_loss": False}, ["box", "objectness", "class"]),
        ({"printed_eq20": True}, ["box", "objectness", "class"]),
    ],
)
def test_the_options_choose_the_loss(options, terms):
    model = fusedet.create_model("cmee-n", 2, size=64, width=1 / 64, **options)
    target = {"boxes": torch.tensor([[4.0, 6, 24, 50]]), "labels": torch.tensor([1])}
    assert list(model(torch.rand(2, 4, 64, 64), [target] * 2)) == terms
