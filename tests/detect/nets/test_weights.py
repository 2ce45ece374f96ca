import json

import pytest
import safetensors.torch
import torch

import fusedet


def test_a_saved_model_comes_back_the_same(tmp_path, batch):
    options = {"size": 64, "fusion": "mage", "stages": "3,4", "modalities": "thermal,event", "width": 1 / 16}
    model = fusedet.create_model("cmee-n", classes=["piéton", "[bold]car"], **options)
    model(*batch)  # moves the BatchNorm statistics
    fusedet.save_model(model, tmp_path / "weights.safetensors")
    for path in (tmp_path, tmp_path / "weights.safetensors"):
        loaded = fusedet.load_model(path)
        assert loaded.config == model.config and loaded.classes == ["piéton", "[bold]car"]
        torch.testing.assert_close(loaded(batch[0]), model.eval()(batch[0]), rtol=0, atol=0)


def stored(**header):
    return safetensors.torch.save({"x": torch.zeros(1)}, {"fusedet": json.dumps(header)} if header else None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (stored(kind="weights", format_version=1)[:-2], "damaged"),
        (stored(), "not a fusedet weights file"),
        (stored(kind="weights", format_version=2), "format version 2"),
        (stored(kind="checkpoint", format_version=1), "is a checkpoint file"),
        (stored(kind="weights", format_version=1, config={"name": "cmee-n", "classes": ["a"]}), "cannot rebuild"),
    ],
    ids=["empty", "cut short", "foreign", "newer", "checkpoint", "other tensors"],
)
def test_other_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "odd.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=f"odd.safetensors.*{message}"):
        fusedet.load_model(tmp_path / "odd.safetensors")
