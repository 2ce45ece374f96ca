import os
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fusedet
from fusedet import devices
from fusedet.data import synthetic
from fusedet.data.feeding import Feed, Frames, in_groups
from fusedet.training.batches import Batches, Order
from fusedet.training.processes import Processes
from fusedet.training.recipes import get_recipe

CPU = torch.device("cpu")


def batches_of(data, first_step=0, recipe="default", modalities=None, workers=0, **changes):
    model = fusedet.create_model("cmee-n", 2, size=64, width=1 / 64, modalities=modalities)
    order = Order(len(data), replace(get_recipe(recipe, "cmee-n"), **changes), 0, Processes(CPU), first_step)
    return list(Batches(data, order, model, torch.float32, workers)), model


def test_processes_share_each_epoch_between_them():
    alone = Order(20, replace(get_recipe("default", "cmee-n"), batch=5, accumulate=2), 0, Processes(CPU))
    steps, shares = list(alone), [list(replace(alone, processes=Processes(CPU, rank, 2))) for rank in (0, 1)]
    epochs = steps[0] + steps[1], steps[2] + steps[3]
    assert Counter(epochs[0]) == Counter(epochs[1]) == Counter(range(20)) and epochs[0] != epochs[1]
    assert [sorted(first + second) for first, second in zip(*shares)] == [sorted(step) for step in steps]
    assert list(replace(alone, first_step=3)) == steps[3:]


def test_a_batch_is_a_function_of_the_seed_and_the_step(data):
    frames = fusedet.open_dataset(data)
    whole, _ = batches_of(frames, batch=2, accumulate=2, epochs=2)
    rest, _ = batches_of(frames, first_step=3, workers=1, batch=2, accumulate=2, epochs=2)
    assert [len(batch.pixels) for batch in whole[3]] == [2, 2]
    torch.testing.assert_close([b.tensors for b in rest[0]], [b.tensors for b in whole[3]], rtol=0, atol=0)


@pytest.mark.parametrize(("modalities", "sensors"), [("rgb,thermal", 2), ("thermal", 1)])
def test_each_file_that_the_model_reads_is_decoded_once_an_epoch(modalities, sensors, data, monkeypatch):
    frames, decoded, read = fusedet.open_dataset(data), Counter(), Image.open
    monkeypatch.setattr(
        Image, "open", lambda file, **k: decoded.update([getattr(file, "name", file)]) or read(file, **k)
    )
    batches_of(frames, modalities=modalities, batch=4, epochs=3)
    assert list(decoded.values()) == [3] * (sensors * len(frames))


def test_without_augmentation_a_batch_is_what_the_model_makes_of_the_items(tmp_path):
    root = synthetic.generate(tmp_path, 3, 1, size=150)
    counts = np.random.default_rng(0).integers(7000, 9000, (100, 150), np.uint16)
    Image.fromarray(counts).save(root / "infrared/train/frame_00000.png")
    frames = fusedet.open_dataset(root)
    [[found]], model = batches_of(frames, recipe="trimodal-paper", batch=3, epochs=1)
    [indices] = Order(3, replace(get_recipe("trimodal-paper", "cmee-n"), batch=3, epochs=1), 0, Processes(CPU))
    expected = model.batch(*zip(*(frames[index] for index in indices))).with_slots(64)
    assert found.sizes == expected.sizes and torch.equal(found.mask, expected.mask)
    torch.testing.assert_close(found.pixels, expected.pixels, atol=2e-4, rtol=0)
    torch.testing.assert_close(found.boxes, expected.boxes)
    assert torch.equal(found.labels[found.mask], expected.labels[found.mask])


def test_rgb_never_learns_alone_from_boxes_in_the_thermal_frames_pixels(data, tmp_path):
    def hidden(frames):
        [[batch]], _ = batches_of(frames, epochs=1)
        return (batch.pixels[:, 2:].amin((2, 3)) == -2).sum(0).tolist()

    frames = fusedet.open_dataset(data)
    misplaced = replace(frames, frames=[replace(frame, misplaced=True) for frame in frames.frames])
    assert np.subtract(hidden(frames), hidden(misplaced)).tolist() == [0, 1]
    with pytest.raises(ValueError, match="thermal frames' pixels"):
        fusedet.train(misplaced, tmp_path / "run", modalities="rgb", evaluate=False)
    assert not (tmp_path / "run").exists()


def read_mixed(index):
    if index == 2:
        raise ValueError("two.png: corrupt image")
    return {"thermal": np.full((2 + index, 3, 1), (51, 13108)[index], (np.uint8, np.uint16)[index])}


@pytest.mark.parametrize("workers", [0, 1])
def test_frames_travel_as_integers_at_their_depth_and_a_refusal_keeps_its_message(workers):
    feed = iter(Feed(read_mixed, [[0], [0, 1], [2]], CPU, workers))
    assert next(feed).planes["thermal"].dtype == torch.uint8
    mixed = next(feed)
    assert mixed.planes["thermal"][:, 0, 0, 0].tolist() == [51 * 257, 13108]
    assert [tuple(image.shape) for image in mixed.images()] == [(1, 2, 3), (1, 3, 3)]
    with pytest.raises(ValueError, match="^two.png: corrupt image$"):
        next(feed)


def read_process(index):
    return {"thermal": np.frombuffer(os.getpid().to_bytes(4, "little"), np.uint8).reshape(1, 4, 1)}


def test_a_feed_keeps_its_workers():
    feed = Feed(read_process, [[0]], CPU, workers=1)
    first, second = (next(iter(feed)).planes["thermal"] for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first, Frames.stack([read_process(0)]).planes["thermal"])


def read_index(index):
    return {"thermal": np.full((1 + index % 4, 2, 1), index, np.uint8)}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_never_writes_over_the_frames_in_use(workers):
    feed = Feed(read_index, [[index] for index in range(14)], CPU, workers)
    for _ in range(2):
        for index, frames in enumerate(feed):
            time.sleep(0.02)  # the workers get as far ahead as they may
            assert frames.planes["thermal"].flatten().tolist() == [index] * 2 * (1 + index % 4)


def test_very_large_frames_come_in_smaller_groups():
    pixels = [100, 100, 100, 20_000_000, 20_000_000, 100, 100]
    assert in_groups(range(7), pixels.__getitem__, 2) == [[0, 1], [2], [3], [4], [5, 6]]


@pytest.mark.parametrize(("cores", "ranks", "on_gpu", "on_cpu"), [(2, 1, 1, 0), (16, 1, 15, 2), (16, 4, 3, 0)])
def test_the_workers_follow_the_cores(cores, ranks, on_gpu, on_cpu, monkeypatch):
    monkeypatch.setattr(devices, "usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert [devices.default_workers(torch.device(name)) for name in ("cuda", "cpu")] == [on_gpu, on_cpu]


@pytest.mark.parametrize(("free", "batch", "workers"), [(2**40, 2**28, 5), (2**26, 2**25, 0), (9 * 2**26, 2**25, 2)])
def test_the_workers_batches_fit_in_shared_memory(free, batch, workers, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(devices, "usable_cores", lambda: 16)
    monkeypatch.setattr(devices, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(devices.shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert devices.default_workers(torch.device("cuda"), batch) == workers
    assert ("--shm-size" in caplog.text) == (free < 2**40)
