import json
from dataclasses import asdict

import pytest
import safetensors.torch
import torch

import fusedet
from fusedet.nets.weights import read_tensors, write_tensors
from fusedops.nn import BiTE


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
        (stored(kind="weights", format_version=99), "format version 99"),
        (stored(kind="checkpoint", format_version=1), "is a checkpoint file"),
        (stored(kind="weights", format_version=1, config={"name": "cmee-n", "classes": ["a"]}), "cannot rebuild"),
    ],
    ids=["empty", "cut short", "foreign", "newer", "checkpoint", "other tensors"],
)
def test_other_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "odd.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=f"odd.safetensors.*{message}"):
        fusedet.load_model(tmp_path / "odd.safetensors")


def tiny(**options):
    """As format 1 could hold it."""
    options = {"sum_path": False, "feedback": False, "aligned_loss": False, "double_3x3": False} | options
    return fusedet.create_model("cmee-n", 2, size=64, width=1 / 16, **options).eval()


def save_as_format_1(model, path, **options):
    later = ("bgr", "thermal_range", "palette", "printed_eq19", "printed_eq20", "letterbox")
    later += ("sum_path", "feedback", "aligned_loss", "double_3x3")
    config = {key: value for key, value in asdict(model.config).items() if key not in later} | options
    header = {"kind": "weights", "format_version": 1, "config": config}
    safetensors.torch.save_file(model.state_dict(), path, {"fusedet": json.dumps(header)})


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
@pytest.mark.parametrize("save", [fusedet.save_model, save_as_format_1])
def test_weights_with_a_spoilt_half_are_refused(tmp_path, save, filler):
    save(tiny(), path := tmp_path / "a.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), filler))
    with pytest.raises(ValueError, match="a.safetensors is damaged"):
        fusedet.load_model(path)


@pytest.mark.parametrize(("old", "new"), [(b"\x07\x07", b"\x07\x06"), (b"1234", b"1235"), (b"checksum", b"checksun")])
def test_one_changed_bit_in_a_checkpoint_is_noticed(tmp_path, old, new):
    tensors = {"x": torch.full((2,), 7, dtype=torch.uint8), "y": torch.ones(()).bfloat16(), "z": torch.zeros(0)}
    write_tensors(path := tmp_path / "a.safetensors", "checkpoint", tensors, {"step": 1234})
    torch.testing.assert_close(read_tensors(path, "checkpoint")[0], tensors)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="a.safetensors is damaged: its checksum"):
        read_tensors(path, "checkpoint")


def test_format_1_takes_its_camera_from_the_runs_record(tmp_path):
    save_as_format_1(tiny(), tmp_path / "weights.safetensors")
    record = {"format_version": 1, "held_out": False, "options": {"bgr": True, "thermal_range": [7000, 9000]}}
    (tmp_path / "data.json").write_text(json.dumps(record))
    (tmp_path / "copy").mkdir()
    fusedet.save_model(fusedet.load_model(tmp_path), tmp_path / "copy/weights.safetensors")
    assert fusedet.load_model(tmp_path / "copy").config.camera == {
        "bgr": True,
        "thermal_range": (7000, 9000),
        "palette": "auto",
        "align": None,
    }


@pytest.mark.parametrize(
    ("fusion", "ignored"),
    [
        ("add", {"heads": 8, "dense_edge": True, "msffm_shortcut": False}),
        ("cmx", {"kv_stride": 2}),
        ("own", {"heads": 4}),
    ],
)
def test_options_that_format_1_ignored_stay_ignored(tmp_path, fusion, ignored):
    fusedet.register_fusion("own", BiTE)
    model = tiny(fusion=fusion)
    save_as_format_1(model, tmp_path / "weights.safetensors", **ignored)
    assert fusedet.load_model(tmp_path).config == model.config


def test_the_fusion_of_format_1_keeps_its_meaning_and_its_bare_weights_fit_no_other(tmp_path):
    model = tiny(kv_stride=1)
    save_as_format_1(model, tmp_path / "weights.safetensors")
    assert fusedet.load_model(tmp_path).config == model.config
    with pytest.raises(RuntimeError, match="Missing.*sum_path"):
        fusedet.create_model("cmee-n", 2, width=1 / 16, double_3x3=False).load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        tiny(double_3x3=True).load_state_dict(model.state_dict())


def test_the_papers_model_of_format_1_keeps_its_meaning(tmp_path):
    earlier = {"printed_eq19": False, "printed_eq20": False, "letterbox": False}
    model = fusedet.create_model("cmee-paper", 2, size=64, width=1 / 8, **earlier).eval()
    save_as_format_1(model, tmp_path / "weights.safetensors")
    assert fusedet.load_model(tmp_path).config == model.config
