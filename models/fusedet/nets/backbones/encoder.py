"""One to three streams that advance stage by stage, with a fusion after each chosen stage."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from fusedet.cuda_streams import side_by_side
from fusedet.nets.backbones.pools import SafePools
from fusedet.nets.config import ModelConfig
from fusedet.nets.fusions import BUILT_IN, build_fusion

Step = Callable[[Tensor], Tensor]


class Stream(nn.Module):
    """A backbone that can be paused after each stage."""

    def __init__(self, stages: Sequence[nn.Module], widths: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.widths = list(widths)

    def steps(self, images: Tensor) -> Sequence[Step]:
        """For each stage, what makes its map from the one before it, or the first from `images`."""
        return list(self.stages)


class Encoder(nn.Module):
    """Maps a normalised batch to one map for each of `stages`, finest first."""

    feedback = False  # for whole models pickled before this option

    def __init__(
        self,
        config: ModelConfig,
        make_stream: Callable[[int], Stream],
        stages: Sequence[int],
        heads: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.has_foreign_layers = bool(config.backbone) or config.fusion not in BUILT_IN
        self.feedback = config.feedback
        self.split = config.stream_channels
        self.stages = [str(stage) for stage in stages]
        streams = [make_stream(channels) for channels in self.split]
        self.streams = nn.ModuleList(streams)
        self.widths = streams[0].widths
        self.fusions = nn.ModuleDict()
        self.thermal_event_fusions = nn.ModuleDict()
        for index, stage in enumerate(stages):
            if stage in config.stages:
                stage_heads = config.heads or (heads[index] if heads else None)
                # CMEE-Det's stride 4 pools its keys to those of stride 8: attention costs 4 times as much, not 16.
                pooled = stage == 1 and config.name.startswith("cmee")
                own = replace(config, kv_stride=2 * config.kv_stride) if pooled else config
                for fusions in (self.fusions, self.thermal_event_fusions)[: len(streams) - 1]:
                    fusions[str(stage)] = build_fusion(own, self.widths[index], stage_heads)

    def forward(self, images: Tensor) -> list[Tensor]:
        with SafePools() if self.has_foreign_layers and torch.is_grad_enabled() else nullcontext():
            return self._encode(images)

    def _encode(self, images: Tensor) -> list[Tensor]:
        # Channels-last is the faster layout for convolutions, and makes a map's tokens a view.
        maps = [_channels_last(x) for x in images.split(self.split, dim=1)]
        streams = side_by_side([stream.steps for stream in self.streams], maps)  # type: ignore[misc, var-annotated]
        outputs: list[Tensor] = []
        for index, stage in enumerate(self.stages):
            maps = side_by_side([steps[index] for steps in streams], maps)
            if stage not in self.fusions:
                fused = maps[0] if len(maps) == 1 else sum(maps[1:], maps[0]) / len(maps)
            elif len(maps) == 2:
                fused, maps[0], maps[1] = _fuse(self.fusions[stage], maps[0], maps[1])
            else:
                merged, maps[1], maps[2] = _fuse(self.thermal_event_fusions[stage], maps[1], maps[2])
                fused, maps[0], _ = _fuse(self.fusions[stage], maps[0], merged)
            if self.feedback and stage in self.fusions and stage != self.stages[-1]:
                maps = [x + fused for x in maps]
            outputs.append(fused)
        return outputs


def _channels_last(x: Tensor) -> Tensor:
    # `contiguous` would leave a one-channel image with strides that convolutions read as NCHW.
    return x.clone(memory_format=torch.channels_last)


def _fuse(fusion: nn.Module, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The fused map, and the two maps that the streams carry on from."""
    result = fusion(a, b)
    fused, next_a, next_b = (result, a, b) if isinstance(result, Tensor) else result
    if not torch.jit.is_tracing() and fused.shape != a.shape:
        raise ValueError(f"{type(fusion).__name__} must keep the shape {tuple(a.shape)}, got {tuple(fused.shape)}")
    return fused, next_a, next_b
