import pytest

import fusedet
from fusedet.nets import fusions
from fusedet.nets.zoo import model_config
from fusedops.nn import GAFF, BiTE


def attention_of(**options):
    fusion = fusedet.create_model("cmee-n", 2, width=1 / 16, **options).fusions[4]
    return next((module.heads, module.kv_stride) for module in fusion.modules() if hasattr(module, "heads"))


@pytest.mark.parametrize("fusion", ["cmee", "mage-bite", "bite", "cmx", "own"])
def test_attention_options_reach_each_fusion_that_has_them(fusion):
    fusedet.register_fusion("own", BiTE)
    assert attention_of(fusion=fusion, heads=4, kv_stride=2) == (4, 2)


@pytest.mark.parametrize("fusion", ["add", "mage", "cssa", "gaff", "own"])
@pytest.mark.parametrize("option", [{"heads": 4}, {"kv_stride": 2}, {"msffm_shortcut": False}, {"dense_edge": True}])
def test_an_option_that_a_fusion_lacks_is_refused(fusion, option):
    fusedet.register_fusion("own", GAFF)
    with pytest.raises(ValueError, match=f"{next(iter(option))}: only.*not {fusion}"):
        model_config("cmee-n", classes=["a"], fusion=fusion, **option)


@pytest.mark.parametrize(("fusion", "heads"), [("add", None), ("bite", 8)])
def test_the_papers_model_takes_other_fusions(fusion, heads):
    config = model_config("cmee-paper", classes=["a"], fusion=fusion)
    assert (config.heads, config.dense_edge) == (heads, False)


def test_a_users_fusion_replaces_a_baseline_of_its_name():
    fusedet.register_fusion("concat", BiTE)
    model = fusedet.create_model("cmee-n", 1, width=1 / 16, fusion="concat")
    assert {type(fusion) for fusion in model.fusions.values()} == {BiTE} and "concat" not in fusions.BUILT_IN
