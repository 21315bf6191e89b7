import pytest
import torch

from ascend_core import CHIPS, chip_for_soc, current_chip, digest, fingerprint


@pytest.mark.parametrize(
    ("soc", "family"),
    [
        ("Ascend310P3", "duo"),
        ("Ascend910B2C", "a2"),
        ("Ascend910B4-1", "a2"),
        ("Ascend910_9382", "a3"),
        ("Ascend950PR_9579", "a5"),
    ],
)
def test_soc_names(soc, family):
    assert chip_for_soc(soc) is CHIPS[family]


@pytest.mark.parametrize("soc", ["Ascend910B", "Ascend910A", "Ascend310B1"])
def test_older_chips_are_refused_by_name(soc):
    with pytest.raises(RuntimeError, match=soc):
        chip_for_soc(soc)


def test_a_misspelt_capability_is_not_a_no():
    with pytest.raises(KeyError, match="npu_rmsnorm"):
        CHIPS["a2"].has("npu_rmsnorm")


def test_every_listed_operator_exists_in_torch_npu(npu):
    import torch_npu

    listed = set().union(*(chip.operators for chip in CHIPS.values()))
    names = {name.split()[0] for name in listed if not name.startswith("mindiesd.")}
    assert [name for name in names if not hasattr(torch_npu, name)] == []


def test_fingerprint_tells_devices_apart(npu):
    facts = fingerprint(npu)
    assert chip_for_soc(facts["chip"]) is current_chip()
    assert facts["cann"] and facts["torch"] == torch.__version__
    assert digest(facts) != digest(fingerprint("cpu"))
    assert digest(facts) == digest(dict(reversed(facts.items())))
