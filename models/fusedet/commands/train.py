import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedet.commands._data_options import DataArgument, with_data_options
from fusedet.nets.fusions import list_fusions
from fusedet.nets.zoo import list_models
from fusedet.training.recipes import DECAYS, OPTIMIZERS
from fusedet.training.run import train

_model = partial(typer.Option, rich_help_panel="Model", show_default=False)
_ablation = partial(typer.Option, rich_help_panel="Ablations of the cmee fusion", show_default=False)
_recipe = partial(typer.Option, rich_help_panel="Recipe")
_augment = partial(typer.Option, rich_help_panel="Augmentation, by default the recipe's")
_machine = partial(typer.Option, rich_help_panel="Machine")


@with_data_options
def command(
    data: DataArgument,
    out: Annotated[Path, typer.Option(help="The run's folder, for its weights, checkpoint, log and curves.")],
    resume: Annotated[bool, typer.Option("--resume", help="Carry on from the folder's checkpoint, if any.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the folder.")] = False,
    evaluate: Annotated[bool, typer.Option("--eval/--no-eval", help="Score the val split.")] = True,
    eval_every: Annotated[int | None, typer.Option(help="Epochs between scores. By default ten a run.")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Log to OUT/tensorboard too.")] = False,
    model: Annotated[str | None, _model(help=f"{', '.join(list_models())}. By default cmee-n.")] = None,
    boxes: Annotated[str | None, _model(help="horizontal (the default) or oriented.")] = None,
    size: Annotated[int | None, _model(help="The long side. By default 640, or for trimodal the frame's own.")] = None,
    fusion: Annotated[str | None, _model(help=f"{', '.join(list_fusions())}.")] = None,
    stages: Annotated[
        str | None,
        _model(help="Where to fuse, such as 3,4 or none; 1 to 4 are strides 4 to 32. With 1, cmee detects there too."),
    ] = None,
    modalities: Annotated[str | None, _model(help="Out of rgb,thermal,event. By default all the data's.")] = None,
    streams: Annotated[int | None, _model(help="2; 1 for early fusion; 3 for a stream a sensor.")] = None,
    feedback: Annotated[bool | None, _model(help="Add each fused map to the streams.")] = None,
    width: Annotated[float | None, _model(help="A cmee model's width multiple; cmee-n's is 0.25.")] = None,
    double_3x3: Annotated[bool | None, _model(help="Two 3x3s in a bottleneck; else a 1x1 and a 3x3.")] = None,
    heads: Annotated[int | None, _model(help="The fusions' attention heads.")] = None,
    kv_stride: Annotated[int | None, _model(help="Pool the fusions' keys and values, for large frames.")] = None,
    backbone: Annotated[str | None, _model(help="A timm model, such as cs3darknet_focus_m or pvt_v2_b1.")] = None,
    pretrained: Annotated[bool, _model("--pretrained", help="Download the timm backbone's weights.")] = False,
    weights: Annotated[Path | None, _model(help="A run or weights file to start from; classes may differ.")] = None,
    efem: Annotated[bool | None, _ablation("--efem/--no-efem", help="Edge enhancement.")] = None,
    msffm: Annotated[bool | None, _ablation("--msffm/--no-msffm", help="Multi-scale dynamic convolution.")] = None,
    cmffm: Annotated[bool | None, _ablation("--cmffm/--no-cmffm", help="Cross-attention; else a sum.")] = None,
    learn_mix: Annotated[bool | None, _ablation("--learn-mix/--freeze-mix", help="Learn λ, or keep it 0.5.")] = None,
    printed_eq3: Annotated[bool | None, _ablation("--printed-eq3", help="Blend across modalities.")] = None,
    msffm_shortcut: Annotated[bool | None, _ablation(help="Add MSFFM's input to its output.")] = None,
    sum_path: Annotated[bool | None, _ablation(help="Add the streams' sum to CMFFM's output.")] = None,
    printed_eq19: Annotated[bool | None, _ablation(help="CMFFM's ReLUs as in the paper.")] = None,
    printed_eq20: Annotated[bool | None, _recipe(help="The CMEE-Det paper's loss weights.", show_default=False)] = None,
    aligned_loss: Annotated[bool | None, _recipe(help="Our loss on CMEE-Det's scores; else a focal one.")] = None,
    letterbox: Annotated[bool | None, _model(help="Pad every frame to a square of --size.")] = None,
    recipe: Annotated[str, _recipe(help="default, paper, cmee-paper, trimodal-paper or a YAML file.")] = "default",
    epochs: Annotated[int | None, _recipe(help="By default the recipe's, like those below.")] = None,
    batch: Annotated[int | None, _recipe(help="Images in a forward pass, over all processes together.")] = None,
    accumulate: Annotated[int | None, _recipe(help="Batches in an optimiser step.")] = None,
    lr: Annotated[float | None, _recipe(help="The peak learning rate.")] = None,
    max_steps: Annotated[int | None, _recipe(help="At most this many optimiser steps; the schedule is fitted.")] = None,
    optimizer: Annotated[str | None, _recipe(help=f"{', '.join(OPTIMIZERS)}. Set --lr to suit it.")] = None,
    momentum: Annotated[float | None, _recipe(help="For AdamW, its first beta.")] = None,
    weight_decay: Annotated[float | None, _recipe(help="Biases and norms have none.")] = None,
    warmup_steps: Annotated[int | None, _recipe(help="Steps over which the rate rises.")] = None,
    decay: Annotated[str | None, _recipe(help=f"How the rate falls: {', '.join(DECAYS)}.")] = None,
    lr_batch: Annotated[int | None, _recipe(help="The rate is for this many images a step; 0 for any.")] = None,
    adam_lr_ratio: Annotated[float | None, _recipe(help="With muon, AdamW's share of the rate.")] = None,
    pretrained_lr_ratio: Annotated[float | None, _recipe(help="A pretrained backbone's share of the rate.")] = None,
    ema: Annotated[float | None, _recipe(help="The decay of the weights' moving average; 0 for none.")] = None,
    clip_norm: Annotated[float | None, _recipe(help="The gradient's greatest norm; 0 for no limit.")] = None,
    rois: Annotated[int | None, _recipe(help="Proposals an image gives Faster R-CNN's box head.")] = None,
    freeze: Annotated[str | None, _recipe(help="Parts to keep as they are, such as backbone.streams,neck.")] = None,
    patience: Annotated[int | None, _recipe(help="Stop after this many epochs with no better val mAP.")] = None,
    seed: Annotated[int, _recipe(help="Decides the first weights, the order and the augmentation.")] = 0,
    mosaic: Annotated[float | None, _augment(help="The chance that a sample is made of four crops.")] = None,
    calm_share: Annotated[float | None, _augment(help="This last share of the run has no mosaic.")] = None,
    scale: Annotated[str | None, _augment(help="The range of zooms, such as 0.6,1.6; none for whole frames.")] = None,
    aim: Annotated[float | None, _augment(help="The chance that a crop is made to hold an object.")] = None,
    colour: Annotated[float | None, _augment(help="The largest change of RGB's brightness and saturation.")] = None,
    flip: Annotated[float | None, _augment(help="The chance of a horizontal flip.")] = None,
    vertical_flip: Annotated[float | None, _augment(help="The chance of a vertical one.")] = None,
    vertical_flips: Annotated[bool, _augment("--vertical-flips", help="Short for --vertical-flip 0.5.")] = False,
    rotate: Annotated[float | None, _augment(help="The chance that a frame is turned.")] = None,
    max_angle: Annotated[float | None, _augment(help="By at most this many degrees, either way.")] = None,
    hide_sensor: Annotated[float | None, _augment(help="The chance that one of a sample's sensors is black.")] = None,
    rgb_shift: Annotated[float | None, _augment(help="RGB's largest shift, as a share of the long side.")] = None,
    device: Annotated[str | None, _machine(help="cpu, cuda, cuda:1, mps. By default a GPU if there is one.")] = None,
    backend: Annotated[str | None, _machine(help="The ops' backend: auto, triton or torch.")] = None,
    amp: Annotated[str, _machine(help="bf16, fp16, off, or auto: 16 bits on a GPU and off elsewhere.")] = "auto",
    compile: Annotated[bool, _machine("--compile", help="Run the network through torch.compile.")] = False,
    capture: Annotated[bool, _machine(help="On a GPU, replay the step as a CUDA graph.")] = True,
    workers: Annotated[int | None, _machine(help="Decoding processes. By default as the cores allow.")] = None,
    *,
    data_options: dict[str, Any],
) -> None:
    """Train a detector. Under torchrun, it trains on all the processes."""
    flags = dict(locals())  # each has the name of an option of `train`
    try:
        train(**{name: value for name, value in flags.items() if value is not None})
    except FloatingPointError as error:
        sys.exit(f"fusedet: stopped, since {error}. What {out} holds is from before that; try a lower --lr")
