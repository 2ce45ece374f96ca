"""The folder layouts that `open_dataset` knows, as a table.

A template is a relative path whose parts are regular expressions, matched without regard to case. `{sensor}` stands
for a sensor's folder name and `{split}` for a split's name. Templates are tried in order, and so are layouts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fusedet.data.find.sensors import SENSOR_NAMES

SPLIT_ALIASES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}

PAIRED_FOLDERS = (
    "{sensor}/images/{split}",
    "images/{sensor}/{split}",
    "images/{split}/{sensor}",
    "{split}/{sensor}/images",
    "{split}/images/{sensor}",
    "{sensor}/{split}/images",
    "{sensor}/{split}",
    "{split}/{sensor}",
    "{sensor}/images",
    "images/{sensor}",
    "{sensor}",
)
# The last is the set's own folder.
LONE_FOLDERS = (*PAIRED_FOLDERS, "JPEGImages", "(?=train|val|test){split}", "")
SPLIT_LISTS = (
    r"meta/{split}\.txt",
    r"ImageSets/Main/{split}\.txt",
    r"(?=train|val|test){split}\.txt",
    r"fold{fold}{split}\.txt",
    r"align_{split}\.txt",
)


def _label_folders(name: str) -> tuple[str, ...]:
    """Where paired folders keep their labels: one folder for both sensors, one for each, or beside the images."""
    shared = (f"{name}/{{split}}", f"{{split}}/{name}", name)
    own = tuple(template.replace("images", name) for template in PAIRED_FOLDERS if "images" in template)
    return (*shared, *own, *PAIRED_FOLDERS)


@dataclass(frozen=True)
class Layout:
    name: str
    reader: str
    """The label format: "coco", or a key of `FILE_READERS`. Where it is "yolo", the files may show it to be another."""
    labels: tuple[str, ...]
    images: tuple[str, ...] = PAIRED_FOLDERS
    lists: tuple[str, ...] = SPLIT_LISTS
    """Files that list each split's stems, where the images of all splits share a folder."""
    sensors: Mapping[str, str] = field(default_factory=lambda: SENSOR_NAMES)
    endings: Mapping[str, str] = field(default_factory=dict)
    """By sensor, the ending of file names that tells this set from others."""
    stacked: bool = False
    """One `.npy` file holds all the modalities."""
    drawn_on: str = "rgb"
    """The image whose pixels a label shared by both sensors is in."""
    registered: bool = True
    """If not, the sensors show different views, and the boxes are the thermal frame's whichever folder holds them."""
    classes: tuple[str, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)
    regions: Mapping[str, str] = field(default_factory=dict)
    """Names that mark regions to ignore unless they are in the class list, each with the class it is ignored for."""
    sparse: bool = False
    """Only some frames were labelled, so one with no label file is not background."""
    borders: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """The width of the blank border around images of a given size."""


_VEDAI_CODES = {
    "1": "car",
    "2": "truck",
    "4": "tractor",
    "5": "camping car",
    "9": "van",
    "10": "other",
    "11": "pickup",
    "23": "boat",
    "31": "plane",
}
_COCO_FILE = r"(?:instances?_|annotations?_)?{split}(?:_annotations?|[_.]coco)?\.json"
_ONLY_COCO_FILE = r"_?(?:annotations?|instances|labels|coco)(?:\.coco|_default)?\.json"

YOLO = Layout("yolo", "yolo", _label_folders("(?:labels|labelTxt)"))
KAIST = Layout(  # its folders are found by `find_kaist`
    "kaist",
    "voc",
    labels=(),
    classes=("person",),
    regions=dict.fromkeys(("people", "person?", "person?a", "cyclist", "ignore"), "person"),
    sparse=True,
)

LAYOUTS = (
    Layout(
        "dronevehicle",
        "voc",
        images=("{split}/{split}img{sensor}", "{split}img{sensor}"),
        labels=("{split}/{split}label{sensor}", "{split}label{sensor}"),
        sensors={"rgb": "", "thermal": "r"},
        classes=("car", "truck", "bus", "van", "freight car"),
        spellings={"feright car": "freight car", "feright": "freight car", "truvk": "truck"},
        borders={(840, 712): 100},
    ),
    Layout(
        "flir-aligned",
        "voc",
        images=("JPEGImages",),
        labels=("Annotations",),
        lists=(r"align_{split}\.txt", r"ImageSets/Main/(?:align_)?{split}\.txt"),
        endings={"rgb": "_RGB", "thermal": "_PreviewData"},
        drawn_on="thermal",
        classes=("person", "car", "bicycle"),
    ),
    *(
        Layout(
            f"vedai-{side}",
            "vedai",
            images=(f"Vehicules{side}",),
            labels=(f"Annotations{side}",),
            lists=(r"fold{fold}{split}\.txt", rf"Annotations{side}/fold{{fold}}{{split}}\.txt"),
            endings={"rgb": "_co", "thermal": "_ir"},
            classes=tuple(_VEDAI_CODES.values()),
            spellings=_VEDAI_CODES,
        )
        for side in (512, 1024)
    ),
    Layout(
        "dvtod",
        "yolo",
        images=("{sensor}/images/{split}",),
        labels=("{sensor}/labels/{split}",),
        sensors={"rgb": "vis1", "thermal": "ir1"},
        registered=False,
        classes=("person", "car", "bicycle"),
    ),
    Layout(
        "m3fd",
        "voc",
        images=("{sensor}",),
        labels=("Annotation",),
        sensors={"rgb": "Vis", "thermal": "Ir"},
        classes=("People", "Car", "Bus", "Motorcycle", "Lamp", "Truck"),
    ),
    Layout("voc", "voc", _label_folders("Annotations?")),  # LLVIP and RTDOD
    YOLO,
    Layout("voc", "voc", _label_folders("labels")),
    Layout(
        "coco",
        "coco",
        labels=(
            f"(?:coco_)?annotations?/{{sensor}}_{_COCO_FILE}",
            r"(?:coco_)?annotations?/(?:instances_)?{split}_{sensor}\.json",
            f"(?:(?:coco_)?annotations?|labels)/{_COCO_FILE}",
            f"{{split}}/{_COCO_FILE}",
            f"{{split}}/{_ONLY_COCO_FILE}",
            f"{{sensor}}/{_COCO_FILE}",
            f"{{sensor}}/{{split}}/{_ONLY_COCO_FILE}",
            f"{{split}}/{{sensor}}/{_ONLY_COCO_FILE}",
            f"(?=instances|annotation|train|val|test){_COCO_FILE}",
            f"annotations?/{_ONLY_COCO_FILE}",
            _ONLY_COCO_FILE,
        ),
    ),
    # Last, since YOLO trainers leave `.npy` caches beside images.
    Layout(
        "trimodal",
        "yolo",
        images=("images/{split}", "{split}/images", "images"),
        labels=("labels/{split}", "{split}/labels", "labels"),
        stacked=True,
        classes=("vehicle",),
    ),
)
