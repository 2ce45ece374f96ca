import io
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from fusedet import create_model, load_model, open_dataset, predict, save_model
from fusedet.evaluation import evaluate
from tests.data.builders import noise, write

FEW = {"max_detections": 5}


@pytest.fixture(scope="module")
def model(make_run):
    return load_model(make_run("cmee-n", size=64, width=1 / 16))


@pytest.fixture(scope="module")
def files(pairs):
    return [pairs / sensor / "val/frame_00004.png" for sensor in ("visible", "infrared")]


def assert_finds(result, model, image):
    found = model([image])[0]
    assert result.labels.tolist() == found["labels"][: len(result)].tolist() != []
    torch.testing.assert_close(result.boxes, found["boxes"][: len(result)], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "convert",
    [
        str,
        Image.open,
        lambda path: Image.open(path).convert("RGBA"),
        lambda path: np.asarray(Image.open(path)),
        lambda path: np.asarray(Image.open(path).convert("RGB")) / 255,
        lambda path: np.asarray(Image.open(path)).astype(np.uint16) * 257,
    ],
)
def test_every_form_of_a_pair_reads_as_its_files_do(model, pairs, files, convert):
    result = predict(model, *map(convert, files), **FEW)
    assert_finds(result, model, open_dataset(pairs, "val")[0][0])
    assert result.names == [model.classes[label] for label in result.labels]
    assert (result.corners, result.missing, result.scores.requires_grad) == (None, (), False)


def test_lists_give_lists_and_a_missing_sensor_is_black(model, pairs, files):
    results = predict(model, [files[0], None, files[0]], [files[1], files[1], None], batch=2, **FEW)
    assert [result.missing for result in results] == [(), ("rgb",), ("thermal",)]
    image = open_dataset(pairs, "val")[0][0]
    for result, kept in zip(results, ([1, 1, 1, 1], [0, 0, 0, 1], [1, 1, 1, 0])):
        assert_finds(result, model, image * torch.tensor(kept)[:, None, None])
    assert predict(model, [], []) == []


def test_a_result_plots_itself_and_the_model_is_left_alone(make_run, files):
    run = make_run("cmee-n", size=64, width=1 / 16, boxes="oriented")
    model, pixels = load_model(run).train(), [np.array(Image.open(path)) for path in files]
    result, bare = (predict(model, *pixels, size=96, conf=conf, **FEW) for conf in (0.1, 1))
    assert (model.training, model.size, model.score_threshold, model.max_detections) == (True, 64, 0.001, 300)
    assert (result.corners.shape, len(bare)) == ((5, 4, 2), 0)
    torch.testing.assert_close(predict(run, *files, size=96, **FEW).scores, result.scores, atol=1e-4, rtol=0)
    before = result.plot()
    pixels[0][:] = 0
    assert Image.open(io.BytesIO(result._repr_png_())).tobytes() == before.tobytes() != bare.plot().tobytes()


def test_the_camera_options_apply_to_arrays(make_run, files, tmp_path):
    camera = {"thermal_range": (7000, 7300), "align": [[2, 0, 3], [0, 2, -1], [0, 0, 1]]}
    model = load_model(make_run("cmee-n", size=64, width=1 / 16, **camera))
    rgb, thermal = (np.array(Image.open(file)) for file in files)
    counts = thermal[::2, ::2].astype(np.uint16) + 7000
    write(tmp_path / "visible/val/a.png", rgb)
    write(tmp_path / "infrared/val/a.png", counts)
    write(tmp_path / "labels/val/a.txt", "0 0.5 0.5 0.2 0.2")
    found = predict(model, rgb, counts, conf=0.01, **FEW)
    assert_finds(found, model, open_dataset(tmp_path, "val", **camera)[0][0])
    with pytest.raises(ValueError, match="can't apply to 8-bit"):
        predict(model, rgb, noise(20, 30))


RGB, HEAT = noise(32, 48, 3), noise(32, 48)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((), {}, ValueError, "no image"),
        ((torch.zeros(3, 32, 48),), {}, TypeError, "a tensor goes to the model itself"),
        ((RGB, 5), {}, TypeError, "thermal must be a path"),
        ((RGB.transpose(2, 0, 1),), {}, ValueError, r"got \(3, 32, 48\)"),
        ((RGB * 1.0,), {}, ValueError, "floats from 0 to 1"),
        ((RGB[:0],), {}, ValueError, "outside the limits"),
        ((RGB, HEAT > 9), {}, ValueError, "must hold numbers"),
        ((RGB, HEAT.T), {}, ValueError, "turned or cropped"),
        ((HEAT, RGB), {}, ValueError, "swapped"),
        (([RGB], HEAT), {}, ValueError, "rgb: 1, thermal: no list"),
        (([None], [None]), {}, ValueError, "a frame has no image"),
        (("no such.png",), {}, FileNotFoundError, "doesn't exist"),
        ((None, None, HEAT), {}, ValueError, "give it as rgb="),
        ((RGB,), {"confidence": 0.5}, TypeError, "unknown option 'confidence'; choose from conf,"),
        ((RGB,), {"conf": 25}, ValueError, "from 0 to 1"),
    ],
)
def test_wrong_inputs_get_a_message(model, arguments, options, error, message):
    with pytest.raises(error, match=message):
        predict(model, *arguments, **options)


def test_an_image_in_the_models_place():
    with pytest.raises(TypeError, match="the first argument must be a detector"):
        predict(RGB, HEAT)


def test_a_result_plots_after_its_file_is_gone(model, files, tmp_path):
    result = predict(model, shutil.copy(files[0], tmp_path / "a.png"), files[1], **FEW)
    (tmp_path / "a.png").unlink()
    assert result.plot() == predict(model, *files, **FEW).plot()


def test_arguments_of_the_wrong_type_are_named(model, pairs, tmp_path):
    for call, arguments, message in (
        (evaluate, (tmp_path, open_dataset(pairs, "val")), "load_model"),
        (evaluate, (model, str(pairs)), "open_dataset"),
        (save_model, (tmp_path / "a.safetensors", model), "a detector and then a path"),
        (open_dataset, (pairs, 1), "a split goes by its name"),
        (create_model, (model, 3), "a model goes by its name"),
        (partial(predict, size=(64, 64)), (model, noise(8, 8, 3)), "size is one number"),
    ):
        with pytest.raises(TypeError, match=message):
            call(*arguments)


def test_a_wrapped_model_is_saved_so_that_it_loads(model, tmp_path):
    save_model(torch.compile(torch.nn.DataParallel(model), backend="eager"), tmp_path / "a.safetensors")
    torch.testing.assert_close(load_model(tmp_path / "a.safetensors").state_dict(), model.state_dict())
