"""Reading the tensors of a checkpoint without running any code that it names."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from safetensors.torch import load_file

from panda_kit.errors import KitError, summarise_error

# The keys under which training scripts nest a state dict, in order of preference.
WRAPPER_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "weights",
)
MAX_WRAPPER_DEPTH = 4


class _InertObject:
    """Replaces every class and function that a pickle names, and ignores all calls."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *args: Any, **kwargs: Any) -> "_InertObject":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _TensorUnpickler(pickle.Unpickler):
    """Skips unknown objects, where torch's `weights_only` would reject the whole file."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it gets, so each result is a new object.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *layout: torch._utils._rebuild_tensor(*layout[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        return type("InertObject", (_InertObject,), {})


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return a checkpoint's state dict, by tensor name.

    Args:
        path: A `.safetensors` file, or a `torch.save` file that holds a state dict, either bare or
            nested under one of `WRAPPER_KEYS`.

    Raises:
        KitError: If the file is missing, corrupt, TorchScript or a pickled object.
    """
    if not path.is_file():
        raise KitError(f"{path}: no such checkpoint file")
    if _is_torchscript(path):
        raise KitError(f"{path}: a TorchScript program, not a checkpoint")
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _load_checkpoint(path)
    except Exception as error:  # a corrupt pickle can raise any exception
        raise KitError(f"{path}: not a readable checkpoint ({summarise_error(error)})") from error
    if not isinstance(content, dict):
        raise KitError(
            f"{path}: holds a pickled object, not a state dict; save the checkpoint with "
            "torch.save(model.state_dict(), path)"
        )
    return {
        str(name): value
        for name, value in _unwrap_state_dict(content).items()
        if isinstance(value, torch.Tensor)
    }


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("constants.pkl") for name in archive.namelist())


def _load_checkpoint(path: Path) -> Any:
    pickle_module = SimpleNamespace(
        __name__="tensors_only", Unpickler=_TensorUnpickler, load=_load_pickle
    )
    with warnings.catch_warnings(action="ignore"):  # torch warns of pickled modules' source code
        return torch.load(path, "cpu", pickle_module=pickle_module, weights_only=False)


def _load_pickle(file: BinaryIO, **options: Any) -> Any:
    return _TensorUnpickler(file, **options).load()


def _unwrap_state_dict(content: dict[Any, Any]) -> dict[Any, Any]:
    for _ in range(MAX_WRAPPER_DEPTH):
        nested = [content[key] for key in WRAPPER_KEYS if isinstance(content.get(key), dict)]
        if not nested:
            break
        content = nested[0]
    return content
