from dataclasses import replace

import numpy as np
import pytest
import shapely
import torch
import torch.nn.functional as F
from torchvision.ops import masks_to_boxes
from torchvision.transforms.v2.functional import adjust_saturation

import fusedops
from fusedet.boxes import areas
from fusedet.data.feeding import Frames
from fusedet.training.augment import warp as warping
from fusedet.training.augment.draw import Augmentation, draw_tiles, place_boxes
from tests.harness import DEVICE, each_backend, launched, needs_kernels

NO_OBJECTS = np.zeros((0, 5))
EVERYTHING = Augmentation(mosaic=0.7, scale=(0.5, 2.0), colour=0.4, flip=0.5, vertical_flip=0.5)
EVERYTHING = replace(EVERYTHING, rotate=0.5, hide_sensor=0.5, rgb_shift=0.1)
SENSORS = ("rgb", "thermal", "event")


def noise(height, width, channels, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, (height, width, channels), dtype, endpoint=True)


def warped(planes, tiles, canvas, backend, dtype=torch.float32, mean=0.0, std=1.0, warp=warping.warp):
    frames = Frames.stack(planes).map(lambda plane: plane.to(DEVICE))
    channels = sum(plane.shape[3] for plane in frames.planes.values())
    statistics = (value + torch.zeros(channels, 1, 1, device=DEVICE) for value in (mean, std))
    with fusedops.use_backend(backend), launched(check_addresses=dtype == torch.float32) as names:
        pixels = warp(frames, tiles, canvas, *statistics, dtype)
    assert names == ["warp_frames"] * (backend == "triton")
    assert pixels.is_contiguous(memory_format=torch.channels_last) and pixels.dtype == dtype
    return pixels.cpu()


def tiles_for(sizes, canvas, how, seed=0, objects=None, sensors=SENSORS):
    return draw_tiles(objects or [NO_OBJECTS] * len(sizes), sizes, canvas, sensors, how, np.random.default_rng(seed))


@pytest.mark.parametrize("mosaic", [0.0, 1.0])
def test_modalities_and_boxes_move_together(mosaic):
    how = Augmentation(mosaic, scale=(0.5, 2.0), flip=0.5, vertical_flip=0.5)
    bright = np.zeros((90, 120, 5), np.uint8)
    bright[20:60, 70:100] = 255
    stacks = [bright] + [np.zeros((50, 70, 5), np.uint8)] * 3
    planes = [{"rgb": x[..., :3], "thermal": x[..., 3:4], "event": x[..., 4:]} for x in stacks]
    objects = [np.array([[70 / 120, 20 / 90, 100 / 120, 60 / 90, 1]])] + [NO_OBJECTS] * 3
    places = set()
    for seed in range(40):
        tiles = tiles_for([(72, 96)] * 4, (96, 128), how, seed, objects)
        for image, boxes, labels in zip(warped(planes, tiles, (96, 128), "torch"), *place_boxes(objects, tiles)):
            torch.testing.assert_close(image, image[:1].expand(5, -1, -1))
            if labels[0] == 1:
                seen = masks_to_boxes(image[:1] > 0.5) + torch.tensor([0, 0, 1, 1])
                torch.testing.assert_close(torch.from_numpy(boxes[:1]), seen, atol=1, rtol=0)
                places.add(tuple(boxes[0]))
    assert len(places) > 25


@pytest.mark.parametrize("mosaic", [0.0, 1.0])
def test_an_oriented_box_stays_on_its_object_at_any_angle(mosaic):
    corners = np.array([[40.0, 20], [88, 40], [78, 64], [30, 44]])

    def mask_of(outline, height, width):
        return shapely.contains_xy(shapely.Polygon(outline), np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5)

    frames = [255 * mask_of(corners, 90, 120).astype(np.uint8)[..., None]] + [np.zeros((90, 120, 1), np.uint8)] * 3
    objects = [np.append(corners / (120, 90), 1)[None]] + [np.zeros((0, 9))] * 3
    how, quadrants = Augmentation(mosaic, scale=(0.7, 1.3), flip=0.5, rotate=1.0), set()
    for seed in range(12):
        tiles = tiles_for([(72, 96)] * 4, (96, 128), how, seed, objects, ["thermal"])
        images = warped([{"thermal": frame} for frame in frames], tiles, (96, 128), "torch")
        for seen, boxes, labels in zip(images[:, 0].numpy() > 0.5, *place_boxes(objects, tiles)):
            assert boxes.shape == (64, 8)
            if labels[0] == 1:
                boxed = mask_of(boxes[0].reshape(4, 2), 96, 128)
                assert (seen & boxed).sum() > 0.95 * seen.sum() and seen.sum() > 0.45 * areas(boxes[0])
                quadrants.add(tuple(boxes[0, 2:4] > boxes[0, :2]))
    assert len(quadrants) == 4


@each_backend
def test_a_hidden_sensor_is_black_and_rgb_moves_alone(backend):
    planes, sensors = {"rgb": noise(8, 32, 3), "thermal": noise(8, 32, 1)}, SENSORS[:2]
    tiles = tiles_for([(8, 32)] * 3, (8, 32), Augmentation(), sensors=sensors)
    tiles.shown[0, :, 0] = tiles.shown[1, :, 1] = False
    tiles.offsets[2, :, 0] = 3, -1
    expected = torch.tensor(np.concatenate([*planes.values()], axis=2) / 255).permute(2, 0, 1).repeat(3, 1, 1, 1)
    expected[0, :3] = expected[1, 3] = 0
    expected[2, :3] = F.pad(expected[2, :3, 1:, :-3], (3, 0, 0, 1), mode="replicate")
    found = warped([planes] * 3, tiles, (8, 32), backend, mean=0.5, std=0.25)
    torch.testing.assert_close(found, (expected.float() - 0.5) / 0.25, atol=5e-5, rtol=0)


def test_sensors_fail_one_at_a_time_and_change_no_other_draw():
    how, sizes = replace(EVERYTHING, rotate=0.0, hide_sensor=0.25), [(30, 40)] * 16
    tiles = tiles_for(sizes, (30, 40), how, sensors=SENSORS[:2])
    assert (~tiles.shown[:, 0]).sum(axis=0).tolist() == [2, 2] and tiles.shown.any(axis=2).all()
    assert 2 < abs(tiles.offsets[..., 0, :]).max() <= 4 and not tiles.offsets[..., 1, :].any()
    assert not tiles.offsets[~tiles.shown[..., 1]].any()
    for sensor in SENSORS:
        alone = tiles_for(sizes, (30, 40), how, sensors=[sensor])
        assert alone.shown.all() and not alone.offsets.any()
    plain = tiles_for(sizes, (30, 40), replace(how, hide_sensor=0.0, rgb_shift=0.0))
    np.testing.assert_equal(plain[:4], tiles[:4])


@pytest.mark.parametrize(("aim", "least", "most"), [(0.0, 0, 0.2), (0.5, 0.45, 0.65), (1.0, 1, 1)])
def test_aimed_crops_hold_an_object(aim, least, most):
    objects = [np.array([[0.1, 0.1, 0.11, 0.11, 0]])] * 200
    tiles = tiles_for([(640, 640)] * 200, (64, 64), Augmentation(scale=(1, 1), aim=aim), objects=objects)
    assert least <= (place_boxes(objects, tiles)[1][:, 0] == 0).mean() <= most


def test_a_mosaic_shows_every_frame_of_the_step_equally_often():
    frames = tiles_for([(32, 32)] * 7, (32, 32), Augmentation(1.0, (1.0, 1.0))).frames
    assert np.bincount(frames.ravel()).tolist() == [4] * 7 and all(len(set(row)) == 4 for row in frames)
    assert not tiles_for([(32, 32)], (32, 32), EVERYTHING).frames.any()


@pytest.mark.parametrize(("count", "slots"), [(0, 64), (64, 64), (65, 256), (1025, 4096)])
def test_no_box_is_dropped_to_fit_the_padding(count, slots):
    objects = [np.tile([0.1, 0.1, 0.5, 0.5, 2], (count, 1)), NO_OBJECTS]
    boxes, labels = place_boxes(objects, tiles_for([(32, 32)] * 2, (32, 32), Augmentation(), objects=objects))
    assert boxes.shape == (2, slots, 4) and (labels == 2).sum(axis=1).tolist() == [count, 0]


@each_backend
@pytest.mark.parametrize("size", [(200, 150), (32, 24), (11, 9)], ids=["shrinks", "stays", "grows"])
def test_a_whole_frame_is_an_antialiased_resize_at_full_depth(backend, size):
    planes = {"rgb": noise(*size, 3), "thermal": noise(size[0] // 2 + 1, size[1] // 2, 1, np.uint16)}
    [found] = warped([planes], tiles_for([(32, 24)], (32, 32), Augmentation()), (32, 32), backend, mean=0.5, std=0.25)
    exact = [torch.tensor(x / np.iinfo(x.dtype).max).permute(2, 0, 1)[None] for x in planes.values()]
    expected = torch.cat([F.interpolate(x, (32, 24), mode="bilinear", antialias=True)[0] for x in exact])
    torch.testing.assert_close(found.double(), F.pad((expected - 0.5) / 0.25, (0, 8)), atol=5e-5, rtol=0)


@each_backend
def test_colour_changes_rgb_alone(backend):
    planes = {"rgb": noise(8, 32, 3), "thermal": noise(8, 32, 1)}
    tiles = tiles_for([(8, 32)], (8, 32), Augmentation(colour=0.4))
    [found] = warped([planes], tiles, (8, 32), backend)
    rgb, thermal = (torch.tensor(x).permute(2, 0, 1) / 255 for x in planes.values())
    saturation, *gains = tiles.colours[0, 0].tolist()
    expected = (adjust_saturation(rgb, saturation) * torch.tensor(gains)[:, None, None]).clamp(0, 1)
    torch.testing.assert_close(found, torch.cat([expected, thermal]))
    assert not torch.allclose(found[:3], rgb, atol=0.01)


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("modalities", ["rgb thermal event", "rgb", "thermal event"])
def test_the_kernel_is_the_pytorch_form(modalities, dtype):
    def frame(height, width, seed):
        planes = {"rgb": noise(height, width, 3, seed=seed), "thermal": noise(17, 23, 1, np.uint16, seed)}
        return {
            name: plane for name, plane in (planes | {"event": noise(height, width, 1)}).items() if name in modalities
        }

    planes, canvas = [frame(40, 61, 1), frame(33, 20, 2)], (20, 40)
    tiles = tiles_for([(26, 40), (40, 24)], canvas, EVERYTHING, seed=3, sensors=modalities.split())
    assert (tiles.windows[:, 3, 2:] > tiles.windows[:, 3, :2]).any()
    expected = warped(planes, tiles, canvas, "torch", mean=0.4, std=0.3)
    found = warped(planes, tiles, canvas, "triton", dtype, mean=0.4, std=0.3)
    torch.testing.assert_close(found.float(), expected, atol=1e-4, rtol=torch.finfo(dtype).eps)


@needs_kernels
def test_a_wrong_kernel_stops_a_run_with_the_remedy(monkeypatch):
    planes, tiles = [{"thermal": noise(8, 32, 1)}], tiles_for([(8, 32)], (8, 32), Augmentation())
    warped(planes, tiles, (8, 32), "triton", warp=warping.checked_warp)
    monkeypatch.setattr(warping, "_warp_in_pytorch", lambda out, *_: out.fill_(0.5))
    with pytest.raises(ValueError, match="augmentation's kernel.*FUSEDOPS_BACKEND=torch"):
        warped(planes, tiles, (8, 32), "triton", warp=warping.checked_warp)
