import collections
import os
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from panda_kit import KitError
from panda_kit.bundle.checkpoint_reader import read_tensors


class CallOnUnpickle:
    def __init__(self, function, *arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


@pytest.mark.parametrize("is_zipped", [False, True])
def test_read_tensors_skips_unknown_objects_and_runs_no_code(tmp_path, monkeypatch, is_zipped):
    module = types.ModuleType("lightning_2020")
    for name, base in [("AttributeDict", dict), ("Steps", list), ("Callback", object)]:
        setattr(module, name, type(name, (base,), {"__module__": module.__name__}))
    callback = module.Callback()
    callback.best = torch.ones(1)
    weight = torch.arange(12.0).view(3, 4)[1:].T
    checkpoint = {
        "hparams": module.AttributeDict(lr=np.float64(1), steps=module.Steps([1, 2]), tags={"a"}),
        "callbacks": {module.Callback: callback},
        "optimiser": collections.defaultdict(dict, a={}),
        "loss": torch.nn.Linear(2, 2),
        "extra": [
            CallOnUnpickle(os.mkdir, str(tmp_path / "ran")),
            CallOnUnpickle(exec, "raise SystemExit"),
        ],
        "state_dict": collections.OrderedDict(w=weight, p=torch.nn.Parameter(torch.ones(1))),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(checkpoint, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zipped)
    tensors = read_tensors(tmp_path / "a.pt")
    assert tensors.keys() == {"w", "p"}
    assert torch.equal(tensors["w"], weight)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "keys", [[], ["state_dict"], ["model_state_dict"], ["model"], ["net"], ["state_dict", "model"]]
)
def test_read_tensors_unwraps_state_dict(tmp_path, keys):
    content = {"w": torch.ones(2)}
    for key in keys:
        content = {"epoch": 3, "best_score": torch.ones(1), key: content}
    torch.save(content, tmp_path / "a.pt")
    assert read_tensors(tmp_path / "a.pt").keys() == {"w"}


def test_read_tensors_reads_safetensors(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "a.safetensors")
    assert read_tensors(tmp_path / "a.safetensors")["w"].tolist() == [1, 1]


def test_read_tensors_rejects_pickled_module(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pt")
    with pytest.raises(KitError, match=r"pickled object.*model\.state_dict"):
        read_tensors(tmp_path / "a.pt")


def test_read_tensors_rejects_torchscript(tmp_path):
    torch.save({}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt", "a") as archive:
        archive.writestr("a/constants.pkl", "")  # torch identifies TorchScript by this entry
    with pytest.raises(KitError, match="TorchScript"):
        read_tensors(tmp_path / "a.pt")


@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.9])
def test_read_tensors_names_truncated_file(tmp_path, kept_fraction):
    path = tmp_path / "a.pt"
    torch.save({"w": torch.ones(1000)}, path, _use_new_zipfile_serialization=False)
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    with pytest.raises(KitError, match=r"a\.pt: not a readable checkpoint"):
        read_tensors(path)
