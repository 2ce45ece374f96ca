"""Checking every file of a split once, so that nothing fails in the middle of a run."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from fusedet.boxes import BOX_KINDS
from fusedet.data.alignment import check_overlap, inside_borders, on_edges
from fusedet.data.catalog import Catalog, Entry, is_coco
from fusedet.data.dataset import Frame, PairedDataset
from fusedet.data.images import Probe, probe_image, probe_stack, probe_thermal
from fusedet.data.labels import Box
from fusedet.data.objects import Drawn, place_objects
from fusedet.data.options import DataOptions
from fusedet.data.problems import FAULT, Problem

_CHUNK = 256
_MAX_THREADS = 8
_NOTICED_STRETCH = 1.1  # 4:3 against 5:4 is 1.07
MOST_STRETCH = 1.5  # 16:9 against 5:4 is 1.42, and 5:4 turned on its side 1.56


def misshape(size: tuple[float, float], other: tuple[float, float]) -> float:
    """How many times wider one frame is than the other at the same height."""
    ratio = size[0] * other[1] / (size[1] * other[0])
    return max(ratio, 1 / ratio)


def _shape_problems(frame: Frame, heat: Probe, stretch: bool) -> list[Problem]:
    ratio = misshape(frame.size, heat.size)
    if ratio <= _NOTICED_STRETCH:
        return []
    sizes = "{} is {}x{} and {} is {}x{}".format(frame.rgb, *frame.size, frame.thermal, *heat.size)
    if ratio > MOST_STRETCH and not stretch:
        raise ValueError(f"{sizes}: one is turned or cropped. If they do show the same view, give --stretch")
    return [Problem("pairs of different shapes, thermal stretched to the RGB frame and not registered", sizes)]


def probe_pair(
    stem: str, rgb: str, thermal: str, options: DataOptions, sensor: str | None = None
) -> tuple[Frame, Probe, list[Problem]]:
    """A pair as a frame without objects, what its thermal image is like, and the problems that it can be read with."""
    if rgb.lower().endswith(".npy"):
        colour = heat = probe_stack(rgb, options)
    else:
        heat = probe_image(thermal) if sensor == "rgb" else probe_thermal(thermal, options)
        colour = heat if thermal == rgb else probe_image(rgb)
    cut_short = [path for path, probe in ((rgb, colour), (thermal, heat)) if probe.truncated]
    none = np.zeros((0, BOX_KINDS[options.boxes] + 1), np.float32)
    frame = Frame(stem, rgb, thermal, colour.size, none, none, colour.channels, truncated=bool(cut_short))
    problems = [Problem("truncated JPEGs, read as far as they go", path) for path in cut_short]
    if options.align and not sensor:
        check_overlap(options.align, heat.size, frame.size, thermal)
        return frame, heat, problems
    return frame, heat, problems + _shape_problems(frame, heat, options.stretch)


def _check_declared(
    entry: Entry, declared: tuple[float, float], sizes: list[tuple[int, int]], boxes: list[Box]
) -> None:
    """A size that is neither image's is believed if they were resized from it: same shape, and the boxes fit."""
    fit = all(c[2] <= 1.1 * declared[0] and c[3] <= 1.1 * declared[1] for box in boxes if (c := box.bounds))
    if not fit or all(misshape(declared, size) > 1.02 for size in sizes):
        raise ValueError(
            f"{entry.label}: gives {entry.label_stem} the size {declared[0]:g}x{declared[1]:g}, but {entry.rgb} is "
            f"{sizes[0][0]}x{sizes[0][1]}, so it is unclear whose pixels the boxes are in"
        )


def _on_thermal(catalog: Catalog, entry: Entry, rgb: tuple[int, int], thermal: tuple[int, int]) -> bool:
    """Whether the boxes were drawn on the thermal frame, given the sizes of the two."""
    if rgb != thermal and (declared := catalog.declared_size(entry)) in (rgb, thermal):
        return declared == thermal
    said = catalog.options.labels == "thermal" and catalog.options.align is not None  # of a label that both share
    return entry.drawn_on == "thermal" or not catalog.layout.registered or said


def _index_entry(catalog: Catalog, entry: Entry) -> tuple[Frame, list[Problem]]:
    boxes = catalog.read_boxes(entry.label_stem, entry.label)
    frame, heat, problems = probe_pair(entry.stem, entry.rgb, entry.thermal, catalog.options, catalog.sensor)
    layout, align = catalog.layout, None if catalog.sensor else catalog.options.align
    borders = layout.borders.get(frame.size, 0), layout.borders.get(heat.size, 0)
    size = frame.size[0] - 2 * borders[0], frame.size[1] - 2 * borders[0]

    on_thermal = _on_thermal(catalog, entry, frame.size, heat.size)
    drawn_size, border = (heat.size, borders[1]) if on_thermal else (frame.size, borders[0])
    declared = catalog.declared_size(entry)
    if declared and boxes and declared not in (frame.size, heat.size):
        _check_declared(entry, declared, [frame.size, heat.size], boxes)
        problems.append(Problem("images of another size than their COCO file gives, boxes scaled to fit", entry.rgb))
    normalised = layout.reader == "yolo" and not is_coco(entry.label or "")
    span = (1, 1) if normalised else tuple(side - 2 * border for side in declared or drawn_size)
    if align and on_thermal:
        own_size = heat.size[0] - 2 * borders[1], heat.size[1] - 2 * borders[1]
        drawn = Drawn(border, span, own_size, on_edges(inside_borders(align, *borders)))
    else:
        drawn = Drawn(border, span, size)
    other_view = misshape(frame.size, heat.size) > _NOTICED_STRETCH and not catalog.options.stretch
    misplaced = on_thermal and not (align or catalog.sensor) and (other_view or not layout.registered)
    if misplaced := misplaced or catalog.is_unregistered_rgb:
        problems.append(Problem("boxes in the thermal frame's pixels, which may miss the objects in RGB", entry.rgb))
    frame = replace(frame, size=size, borders=borders, sensor=catalog.sensor, misplaced=misplaced)
    frame, left_out = place_objects(frame, boxes, drawn, catalog.class_map, catalog.options.boxes)
    return frame, problems + left_out


def _index_chunk(catalog: Catalog, entries: list[Entry]) -> tuple[list[Frame], list[Problem]]:
    frames, problems = [], []
    for entry in entries:
        try:
            frame, found = _index_entry(catalog, entry)
        except (ValueError, OSError) as fault:
            problems.append(Problem(FAULT, str(fault)))
        else:
            frames.append(frame)
            problems += found
    return frames, problems


def index_split(catalog: Catalog, split: str) -> PairedDataset:
    """The sound pairs of a split, with every problem listed and none raised."""
    entries, problems = catalog.entries(split)
    classes = catalog.class_map.classes
    chunks = (entries[start : start + _CHUNK] for start in range(0, len(entries), _CHUNK))
    frames = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for indexed, found in pool.map(partial(_index_chunk, catalog), chunks):
            frames += indexed
            problems += found
    if len(counts := Counter(frame.channels for frame in frames)) > 1:
        usual = counts.most_common(1)[0][0]
        odd = (frame for frame in frames if frame.channels != usual)
        problems += [Problem(FAULT, f"{f.rgb}: has {f.channels} channels, the other frames {usual}") for f in odd]
        frames = [frame for frame in frames if frame.channels == usual]
    if catalog.options.sensor and not catalog.sensor:
        kind = "sets with several sensors, all read in spite of --sensor; --modalities and --blank choose among them"
        problems.append(Problem(kind, str(catalog.path)))
    return PairedDataset(catalog.path, catalog.layout.name, split, classes, catalog.options, frames, problems)
