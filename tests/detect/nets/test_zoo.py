import pytest
import torch

import fusedet


def count(name, classes, **options):
    with torch.device("meta"):
        return sum(weight.numel() for weight in fusedet.create_model(name, classes, **options).parameters())


@pytest.mark.parametrize(
    ("size", "published"),
    list(enumerate([27_786_433, 60_014_945, 82_104_673, 121_856_353, 155_397_473, 196_598_113])),
)
def test_trimodal_with_cmx_has_the_published_size(size, published):
    assert count(f"trimodal-b{size}", 1, fusion="cmx") == published


def test_cmee_paper_has_the_published_size():
    assert count("cmee-paper", 3) == pytest.approx(115.5e6, rel=0.005)
    assert count("cmee-paper", 3, fusion="add") == pytest.approx(72.7e6, abs=0.05e6)


def test_cmee_sizes_grow():
    counts = [count(f"cmee-{size}", 3) for size in "nsml"]
    assert counts == sorted(set(counts))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolo", {}, "unknown model 'yolo'.*cmee-n.*trimodal-b5"),
        ("cmee-n", {"fusion": "sum"}, "unknown fusion 'sum'.*mage-bite.*add"),
        ("cmee-n", {"stages": [0]}, "stage '0'; choose from 1, 2, 3, 4"),
        ("cmee-n", {"streams": 0}, "streams must be 1, 2 or 3"),
        ("cmee-n", {"boxes": "rotated"}, "boxes must be horizontal or oriented"),
        ("trimodal-b0", {"stages": "1,5"}, "stage '5'; choose from 1, 2, 3, 4"),
        ("cmee-n", {"modalities": "rgb,depth"}, "'depth'; choose from rgb, thermal, event"),
        ("cmee-n", {"modalities": []}, "choose from rgb, thermal, event"),
        ("cmee-n", {"streams": 3}, "3 streams need rgb, thermal and event"),
        ("cmee-n", {"heads": 3}, "heads.*16.*1, 2, 4, 8, 16"),
        ("cmee-n", {"fusion": "add", "efem": False}, "efem: only the cmee fusion"),
        ("cmee-n", {"efem": False, "printed_eq3": True}, "switched off"),
        ("cmee-n", {"backbone": "resnet19"}, "unknown backbone 'resnet19'"),
        ("cmee-n", {"pretrained": True}, "timm backbone"),
        ("cmee-n", {"size": 0}, "size must be between"),
        ("cmee-n", {"colour": "red"}, "unknown model option 'colour'.*fusion"),
        ("cmee-n", {"classes": ["a"]}, "num_classes is 2"),
        ("trimodal-b0", {"width": 0.5}, "width is a cmee model's"),
    ],
)
def test_impossible_models_are_refused_with_the_choices(name, options, message):
    with pytest.raises(ValueError, match=message):
        fusedet.create_model(name, 2, **options)
