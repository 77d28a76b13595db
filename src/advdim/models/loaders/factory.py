"""A model that the user's own file builds."""

import importlib.util
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from advdim import storage
from advdim.errors import InputError, first_line, suggestion
from advdim.models.adapters import as_classifier
from advdim.models.contract import Classifier
from advdim.models.loaders.keras import is_keras
from advdim.models.weights import Weights, load_into

_FOLDERS: set[Path] = set()  # of the files that have run
# What another process imports in place of a user's file.
FORWARDER = """\
__file__ = {path!a}
with open(__file__, "rb") as __source:
    exec(compile(__source.read(), __file__, "exec"))
"""


def _forget_namesakes(folder: Path) -> None:
    """So that `import net` in v2/model.py gets v2/net.py, and not the v1/net.py of an earlier model."""
    for name in {path.stem for path in folder.iterdir()} & sys.modules.keys():
        family = [key for key in sys.modules if key.partition(".")[0] == name]
        files = [Path(getattr(sys.modules[key], "__file__", None) or "") for key in family]
        places = [other / (name + suffix) for other in _FOLDERS - {folder} for suffix in ("", ".py")]
        if any(file.is_relative_to(place) for file in files for place in places):
            for key in family:
                del sys.modules[key]
    _FOLDERS.add(folder)


@cache
def _forwarders() -> tempfile.TemporaryDirectory[str]:
    """Held until the process ends, and removed then."""
    return tempfile.TemporaryDirectory(prefix="advdim-modules-")


def _importable_name(path: Path) -> str:
    """A module name that hides no other, and by which a DataLoader's workers can import the file.

    They start afresh, with our `sys.path`, and find a Dataset's class by the name of its module.
    """
    name = f"advdim_user_{storage.key_of(str(path))}"
    folder = _forwarders().name
    storage.write_text(Path(folder, f"{name}.py"), FORWARDER.format(path=str(path)))
    if folder not in sys.path:
        sys.path.append(folder)
    return name


def load_function(name: str) -> Any:
    """The object that "file.py:name" names. The file runs as any script of the user's would."""
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser()
    if not file.endswith(".py"):
        raise InputError(f"Name the function in the file, as in {name}:build.")
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    spec = importlib.util.spec_from_file_location(_importable_name(path.resolve()), path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _forget_namesakes(path.parent.resolve())
    sys.path.insert(0, str(path.parent.resolve()))  # for its own imports, which may come late
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # not from a stale .pyc
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{path} failed: {type(error).__name__}: {first_line(error)}") from error
    if not callable(getattr(module, attribute, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{path} has no function {attribute!r}. {suggestion(attribute, names)}")
    return getattr(module, attribute)


def load_factory(name: str, weights: Weights | None) -> Classifier:
    factory = load_function(name)
    try:
        network = factory if isinstance(factory, nn.Module) or is_keras(factory) else factory()
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{name} failed: {type(error).__name__}: {first_line(error)}") from error
    if not callable(network):
        raise InputError(f"Expected {name} to return a model, got {type(network).__name__}.")
    if not weights:
        return as_classifier(network)
    if not isinstance(network, nn.Module) or is_keras(network):
        raise InputError(f"{name} returns no PyTorch module to put weights in. Load them in the factory.")
    found = weights.of_network(network.state_dict())
    load_into(network, found.state, weights.path)
    model = as_classifier(network)
    model.notes.append(found.note)
    return found.behind_its_layer(model)
