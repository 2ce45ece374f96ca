import pytest
import torch
import torch.nn.functional as F

import fusedet
from fusedet.nets.backbones.darknet import CSPBlock
from fusedet.nets.fusions.cmee import CMEEFusion
from fusedet.nets.zoo import model_config

FUSIONS = ["cmee", "mage-bite", "mage", "bite", "cmx", "cssa", "gaff", "add", "concat", "cft", "icafusion"]


def small(name, **options):
    model = fusedet.create_model(name, 2, size=64, **options)
    if name.startswith("trimodal"):
        model.sample_rois(16)
    return model


def without_gradient(model, batch):
    losses = model(*batch)
    sum(losses.values()).backward()
    assert all(loss.isfinite() for loss in losses.values())
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)
    return [name for name, weight in model.named_parameters() if weight.grad is None]


@pytest.mark.parametrize("name", ["cmee-n", "trimodal-b0"])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_each_fusion_trains_in_each_detector(name, fusion, batch):
    model = small(name, fusion=fusion)
    assert not without_gradient(model, batch)
    weights = list(model.fusions[2].parameters())
    assert fusion in ("add", "cssa") or any(weight.grad.any() for weight in weights)


@pytest.mark.parametrize(
    ("modalities", "streams", "read"),
    [
        ("rgb", 2, [0, 1, 2]),
        ("thermal", 2, [3]),
        ("event", 2, [4]),
        ("thermal,rgb", 2, [0, 1, 2, 3]),
        ("rgb,event", 2, [0, 1, 2, 4]),
        ("thermal,event", 2, [3, 4]),
        ("rgb,thermal,event", 2, [0, 1, 2, 3, 4]),
        ("rgb,thermal,event", 3, [0, 1, 2, 3, 4]),
    ],
)
def test_a_model_reads_its_modalities_and_no_others(modalities, streams, read, batch):
    model = small("cmee-n", modalities=modalities, streams=streams, width=1 / 16)
    images = batch[0].requires_grad_()
    assert not without_gradient(model, batch)
    assert images.grad.abs().sum((0, 2, 3)).nonzero().flatten().tolist() == read
    assert len(model.backbone.streams) == min(streams, len(model.modalities))


@pytest.mark.parametrize("stages", [(), (1,), (2, 4)])
def test_a_stage_without_a_fusion_gives_the_mean_of_its_streams(stages, batch):
    model = small("trimodal-b0", stages=stages).eval()
    encoder, seen = model.backbone.encoder, []
    for stream in encoder.streams:
        stream.stages[2].register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert tuple(model.fusions) == stages
    torch.testing.assert_close(encoder(batch[0])[2], (seen[0] + seen[1]) / 2)


@pytest.mark.parametrize("backbone", [None, "test_resnet"])
def test_rectified_streams_carry_on(backbone, batch):
    model = small("trimodal-b0", stages=[1], backbone=backbone).eval()
    last_map = model.backbone.encoder(batch[0])[3]
    last_map.square().sum().backward()
    assert model.fusions[1].rectify.spatial_out.weight.grad.any()


@pytest.mark.parametrize("part", ["efem", "msffm", "cmffm"])
def test_each_cmee_module_can_be_switched_off(part, batch):
    model = small("cmee-n", width=1 / 16, **{part: False})
    assert not without_gradient(model, batch)
    parts = {"efem", "msffm", "cmffm", "sum_path"} - {part}
    assert {key.split(".")[0] for key in model.fusions[2].state_dict()} == parts


def test_the_default_fusion_starts_near_the_sum_and_the_papers_does_not():
    a, b = torch.randn(2, 2, 16, 6, 7)
    ours, papers = (CMEEFusion(16, 1, model_config(name, classes=("a",))) for name in ("cmee-n", "cmee-paper"))
    assert (ours(a, b) - (a + b)).std().item() == pytest.approx(0.1, abs=0.005)
    assert (papers(a, b) - (a + b)).std() > 0.5
    config = model_config("cmee-paper", classes=("a",))
    assert (config.feedback, config.aligned_loss, config.kv_stride) == (False, False, 1)


@pytest.mark.parametrize(("options", "share"), [({}, 1), ({"feedback": False}, 0), ({"fusion": "add"}, 0)])
def test_the_streams_carry_on_from_the_fused_map(options, share):
    encoder, seen = small("cmee-n", width=1 / 16, **options).backbone, {}
    encoder.fusions["2"].register_forward_hook(lambda _, maps, fused: seen.update(own=maps[1], fused=fused))
    encoder.streams[1].stages[1].register_forward_pre_hook(lambda _, maps: seen.update(next=maps[0]))
    encoder(torch.randn(2, 4, 64, 64))
    torch.testing.assert_close(seen["next"], seen["own"] + share * seen["fused"])


@pytest.mark.parametrize(
    ("name", "options", "stream", "neck", "residual"),
    [
        ("cmee-n", {}, [[3], [3, 3], [3, 3], [1]], [[3], [3], [3], [1]], True),
        ("cmee-n", {"stages": "1,2,3,4"}, [[3], [3, 3], [3, 3], [1]], [[3], [3], [3], [1], [3]], True),
        ("cmee-n", {"double_3x3": False}, [[1], [1, 1], [1, 1, 1], [1]], [[1]] * 4, False),
        ("cmee-paper", {}, [[1] * count for count in (3, 6, 9, 3)], [[1] * 3] * 4, False),
    ],
)
def test_the_first_kernel_of_each_bottleneck(name, options, stream, neck, residual):
    with torch.device("meta"):
        model = fusedet.create_model(name, 1, **options)
    for part, kernels, residuals in ((model.backbone.streams[0], stream, True), (model.neck, neck, residual)):
        blocks = [module for module in part.modules() if isinstance(module, CSPBlock)]
        assert [[first[0].kernel_size[0] for first, _ in block.chain] for block in blocks] == kernels
        assert {block.residual for block in blocks} == {residuals}


def test_only_cmee_has_bottlenecks_to_change():
    with pytest.raises(ValueError, match="double_3x3 .* trimodal-b0 has none"):
        model_config("trimodal-b0", classes=("a",), double_3x3=True)


def test_a_frozen_mix_is_not_a_parameter():
    def mixes(model):
        return [name for name, _ in model.named_parameters() if ".mix." in name]

    assert len(mixes(small("cmee-n"))) == 6
    assert not mixes(small("cmee-n", learn_mix=False))


def test_printed_eq3_is_the_papers_formula():
    config = model_config("cmee-n", classes=("a",), printed_eq3=True, msffm=False, cmffm=False)
    fusion = CMEEFusion(8, None, config).double()
    first, second = fusion.efem
    first.mix.bias.data.fill_(0.7)
    second.mix.bias.data.fill_(-0.4)
    a, b = torch.randn(2, 2, 8, 6, 7, dtype=torch.float64)

    smooth = first.smooth(a), second.smooth(b)
    means, maxima = ([pool(x, 3, 1, 1) for x in smooth] for pool in (F.avg_pool2d, F.max_pool2d))
    edge_a = first.edge(first.mix() * means[0] + (1 - first.mix()) * means[1]) - a
    edge_b = second.edge(second.mix() * maxima[0] + (1 - second.mix()) * maxima[1]) - b
    expected = a + a * first.gate(edge_a).sigmoid() + b + b * second.gate(edge_b).sigmoid()
    torch.testing.assert_close(fusion(a, b), expected)


def test_a_registered_fusion_is_used_and_its_shape_checked(batch):
    @fusedet.register_fusion("too-wide")
    class TooWide(torch.nn.Identity):
        def forward(self, a, b):
            return torch.cat([a, b], dim=1)

    assert fusedet.list_fusions() == [*FUSIONS, "too-wide"]
    with pytest.raises(ValueError, match="TooWide must keep the shape"):
        small("cmee-n", fusion="too-wide")(*batch)
    with pytest.raises(ValueError, match="built-in"):
        fusedet.register_fusion("add", TooWide)


def test_an_installed_package_can_offer_a_fusion(tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[fusedet.fusions]\nmine = fusedops.nn:GAFF\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(small("cmee-n", fusion="mine").fusions[2]).__name__ == "GAFF"
