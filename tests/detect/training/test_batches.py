from collections import Counter
from random import Random

import pytest
import torch
from torchvision.ops import masks_to_boxes

import fusedet
from fusedet.training.augment import Augmentation, collage, jitter_colour
from fusedet.training.batches import TrainingSamples
from fusedet.training.processes import Processes
from fusedet.training.recipes import get_recipe

CPU = torch.device("cpu")


def bright_box():
    image = torch.zeros(5, 90, 120)
    image[:, 20:60, 70:100] = 1
    return image, {"boxes": torch.tensor([[70.0, 20, 100, 60]]), "labels": torch.tensor([1])}


@pytest.mark.parametrize("frames", [1, 4])
def test_modalities_and_boxes_move_together(frames):
    how = Augmentation(scale=(0.5, 2.0), flip=0.5, vertical_flip=0.5)
    background = torch.zeros(5, 50, 70), {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)}
    places = set()
    for seed in range(60):
        random = Random(seed)
        samples = random.sample([bright_box()] + [background] * (frames - 1), frames)
        image, target = collage(samples, [(72, 96)] * frames, (96, 128), how, random)
        assert image.shape == (5, 96, 128) and (image == image[0]).all()
        if len(target["boxes"]):
            torch.testing.assert_close(
                target["boxes"], masks_to_boxes(image[:1] > 0.55) + torch.tensor([0, 0, 1, 1]), atol=1, rtol=0
            )
            places.add(tuple(target["boxes"][0].tolist()))
    assert len(places) > 25


def test_colour_changes_rgb_alone():
    image = torch.rand(5, 8, 8)
    jittered = jitter_colour(image, 0.4, Random(0))
    assert torch.equal(jittered[3:], image[3:]) and not torch.allclose(jittered[:3], image[:3], atol=0.01)


def test_processes_share_each_epoch_between_them():
    model = fusedet.create_model("cmee-n", 2, size=64, width=1 / 64)
    samples = TrainingSamples([bright_box()] * 20, model, get_recipe("default", "cmee-n", batch=5, accumulate=2), 0)
    draws = [draw for rank in (0, 1) for batch in samples.draws(0, Processes(CPU, rank, 2)) for draw in batch]
    orders = [[frame for step, _, frame in sorted(draws) if step // 2 == epoch] for epoch in (0, 1)]
    assert Counter(orders[0]) == Counter(orders[1]) == Counter(range(20)) and orders[0] != orders[1]
    assert sorted(draws) == [draw for batch in samples.draws(0, Processes(CPU)) for draw in batch]
