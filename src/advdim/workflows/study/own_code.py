"""The user's own backbones and defenses in a study: their names, and keys that change when they do."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from torch import nn

from advdim import devices, storage
from advdim.errors import InputError
from advdim.models.backbones import BACKBONES
from advdim.models.checkpoint import digests_of
from advdim.models.own_code import CPU, Code, names_code, own_backbone, own_defense, sketch
from advdim.runs.sources import with_imports
from advdim.settings.common import REGIMES
from advdim.workflows.study.settings import OBJECT, Objects, StudySettings


def own_code(settings: StudySettings, objects: Objects) -> dict[str, Code]:
    """By their names in the settings."""
    found = {}
    for name in (*settings.backbones, *settings.regimes):
        if name.startswith(OBJECT) and name not in objects:
            raise InputError(
                f"{name} stands for an object. Pass the object itself, or name file.py:function."
            )
        if name in objects or names_code(name):
            found[name] = Code(name.removeprefix(OBJECT), objects.get(name))
    for names, taken in ((settings.backbones, BACKBONES), (settings.regimes, REGIMES)):
        labels = [found[name].label if name in found else name for name in names]
        for name in found.keys() & names:
            if labels.count(label := found[name].label) > 1 or label in taken:
                raise InputError(f"Two backbones or regimes would be called {label}. Rename one.")
    return found


def backbone_key(code: Code, classes: Sequence[str], resolution: int, bands: int) -> str:
    return _key(code, lambda: own_backbone(code, classes, resolution, bands), resolution, bands)


def defense_key(code: Code, resolution: int, bands: int) -> str:
    return _key(code, lambda: own_defense(code, resolution, bands), resolution, bands)


def _key(code: Code, build: Callable[[], nn.Module], resolution: int, bands: int) -> str:
    """Of its source, and of what it builds, which also shows the files and variables that it reads."""
    sources = _sources(code)
    with devices.seeded(0, CPU):
        module = build()
        outputs = sketch(module, resolution, bands).half()  # coarse enough to be the same on another machine
    numbers = [  # such as a rate of dropout, which shows in no output
        {name: value for name, value in vars(part).items() if isinstance(value, int | float)}
        for part in module.modules()
    ]
    return storage.key_of(code.label, sources, numbers, digests_of([*module.state_dict().values(), outputs]))


def _sources(code: Code) -> list[str]:
    function = code.function
    if code.given is None:
        file = Path(code.name.rpartition(":")[0]).expanduser()
        return sorted(map(storage.digest_of, with_imports(file.resolve())))
    with suppress(OSError, TypeError):  # typed at a prompt
        return [
            inspect.getsource(
                function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
            )
        ]
    return []
