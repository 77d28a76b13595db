"""Reading weights, as training scripts save them, without running code from the file."""

import argparse
import re
import shlex
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from advdim.errors import InputError, first_line
from advdim.models.contract import Classifier
from advdim.models.statements import statement_in

# Those that timm loads. Other names are not safe: MMEngine keeps its raw weights in "ema_state_dict".
EMA_ENTRIES = ("state_dict_ema", "model_ema")
PLAIN_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])_orig_mod\.(module\.)?")  # DataParallel and torch.compile
EMA_PREFIX = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
# What a training module keeps beside its network, and which takes no part in a prediction.
BOOKKEEPING = re.compile(
    r"loss|criterion|metric|class_weight|(?<![a-z])acc|n_averaged$|(^|\.)(step|initted)$"
)
NORMALIZER = re.compile(r"(?:^|\.)norm\w*\.(?:new_)?(mean|std)$")  # as MadryLab's robustness saves it
# Before PyTorch 1.6 a checkpoint began with this pickled number, and earlier still it was a tar file.
OLD_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")
TAR_MAGIC, TAR_MAGIC_AT = b"ustar", 257
CONVERSION = (  # Python 2 wrote some of these files, and only latin1 reads its arrays
    "import sys, torch; "
    "torch.save(torch.load(sys.argv[1], 'cpu', weights_only=False, encoding='latin1'), sys.argv[2])"
)


@dataclass(frozen=True)
class Weights:
    path: Path
    state: dict[str, Tensor]
    arguments: dict[str, Any]  # of the training script, where it stored them
    source: str = ""  # the part of the file that `state` came from
    ema: bool = False
    passed_over: tuple[str, ...] = ()  # other entries that are named like an average
    entries: Mapping[Any, Any] = field(default_factory=dict)  # all that lies beside the weights
    statistics: dict[str, Tensor] = field(default_factory=dict)  # of a layer in front of the network

    @property
    def note(self) -> str:
        kind = "moving-average (EMA) weights" if self.ema else "weights"
        where = f", under {self.source!r}" if self.source else ""
        unused = "".join(f" Its entry {name!r} is not used." for name in self.passed_over)
        return f"The {kind} are those of {self.path.name}{where}.{unused}"

    def outputs(self, layer: str) -> int:
        return len(self.weight(layer))

    def weight(self, layer: str) -> Tensor:
        if f"{layer}.weight" not in self.state:
            raise InputError(f"{self.path} does not fit this architecture: it has no {layer}.weight.")
        return self.state[f"{layer}.weight"]

    def of_network(self, names: Collection[str]) -> "Weights":
        """The part that holds the tensors `names`. Lightning, for one, nests it under a prefix."""
        first = next(iter(names), "")
        prefixes = [key.removesuffix(first) for key in self.state if f".{key}".endswith(f".{first}")]
        needed = [name for name in names if not name.endswith("num_batches_tracked")]  # old files lack it
        found = {prefix: sum(prefix + name in self.state for name in needed) for prefix in prefixes}
        # Half will do, so that a file with another head is found and then refused for what it lacks.
        copies = [prefix for prefix in prefixes if found[prefix] == max(found.values()) > len(needed) / 2]
        chosen = [prefix for prefix in copies if EMA_PREFIX.search(prefix)] or copies
        if any(not self._same_network(chosen[0], other, needed) for other in chosen[1:]):
            raise InputError(f"{self.path} holds several networks, under {chosen}. Save the one to measure.")
        prefix = min(chosen, key=len, default="")
        extra = [
            key
            for key in self.state
            if not any(key.startswith(p) and key.removeprefix(p) in names for p in copies)
        ]
        layer = {key: match[1] for key in extra if (match := NORMALIZER.search(key))}
        unused = {key for key in extra if BOOKKEEPING.search(key) or key in layer}
        if outside := [
            key for key in extra if key not in unused and not key.startswith(tuple(copies or [""]))
        ]:
            raise InputError(
                f"{self.path} holds {outside[0]!r} beside the network under {prefix!r}, and this "
                "architecture has no place for it. Build the whole model in a file.py:factory."
            )
        others = tuple(p for p in copies if p != prefix and not prefix.startswith(p))
        state = {
            key.removeprefix(prefix): tensor
            for key, tensor in self.state.items()
            if key.startswith(prefix) and key not in unused and not key.startswith(others)
        }
        source = ".".join(filter(None, [self.source, prefix.rstrip(".")]))
        ema, statistics = (
            self.ema or bool(EMA_PREFIX.search(prefix)),
            {name: self.state[key] for key, name in layer.items()},
        )
        return replace(self, state=state, source=source, ema=ema, statistics=statistics)

    def _same_network(self, first: str, second: str, names: Collection[str]) -> bool:
        pairs = ((self.state.get(first + name), self.state.get(second + name)) for name in names)
        return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)

    def behind_its_layer(self, model: Classifier) -> Classifier:
        """`model` with the normalization that was saved in front of the network, if one was."""
        return statement_in(self.statistics, self.path).applied_to(model, self.path)


def unreadable(path: Path, error: BaseException) -> InputError:
    if not path.is_file():
        return InputError(f"{path} does not exist.")
    with path.open("rb") as file:
        start = file.read(512)
    head = start.lstrip().lower()
    if head.startswith((b"<!doctype", b"<html", b"<?xml")):
        return InputError(f"{path} is a web page, not a model. Download it again.")
    if head.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a Git LFS pointer, not a model. Run 'git lfs pull'.")
    if _is_torchscript(path):
        return InputError(
            f"{path} is TorchScript, which PyTorch no longer loads. Save the original model as a .pt2 file, "
            "with torch.export.save. If only this file is left, make an ONNX file of it in an older "
            "PyTorch, with torch.onnx.export(..., dynamo=False)."
        )
    if OLD_MAGIC in start[:32] or start.startswith(TAR_MAGIC, TAR_MAGIC_AT):
        return _in_old_format(path)
    if "Unsupported global" in str(error):
        return _holds_objects(path)
    return InputError(f"{path} cannot be read and may be cut short: {first_line(error)}")


def _is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    return False


def _in_old_format(path: Path) -> InputError:
    files = shlex.join([str(path), str(path.with_name(f"{path.stem}-converted.pth"))])
    return InputError(
        f"{path} is in the format from before PyTorch 1.6, which cannot be read without running code from "
        f'the file. If you trust it, convert it: python -c "{CONVERSION}" {files}'
    )


def _holds_objects(path: Path) -> InputError:
    return InputError(f"{path} holds Python objects, which could run code. Save model.state_dict() instead.")


def without_architecture(path: Path) -> InputError:
    return InputError(f"{path} holds weights alone. Name their architecture: timm:NAME --weights {path}")


class _Unread:
    """Stands in for any class or function that a checkpoint names, so that none is imported or called."""

    def __new__(cls, *arguments: object) -> "_Unread":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _UnreadMapping:
    """The same for a kind of dictionary, into which the file goes on to put items."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _unpickled(path: Path) -> Any:
    """Settings beside the weights may be paths, NumPy numbers or anything else. None of them is needed."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    stand_ins: list[Any] = [
        (_UnreadMapping if name.lower().endswith("dict") else _Unread, name)
        for name in named
        if name != "argparse.Namespace"
    ]
    with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
        return torch.load(path, map_location="cpu", weights_only=True)


def open_weights(path: Path) -> Weights:
    try:
        content = load_file(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
    except Exception as error:  # each format fails in its own way
        raise unreadable(path, error) from error
    top = content if isinstance(content, Mapping) else {}
    arguments = top.get("args", top.get("hyper_parameters"))
    arguments = vars(arguments) if isinstance(arguments, argparse.Namespace) else arguments
    entries: list[str] = []
    while isinstance(content, Mapping) and (entry := _entry_of_weights(content)):
        entries.append(entry)
        content = content[entry]
    if any(isinstance(value, _Unread) for value in (content, top.get("model"))) and not entries:
        raise _holds_objects(path)
    if not _is_state(content):
        raise InputError(f"{path} holds no state dict.")
    return Weights(
        path,
        {WRAPPERS.sub("", name): tensor for name, tensor in content.items()},
        dict(arguments) if isinstance(arguments, Mapping) else {},
        ".".join(entries),
        any(entry in EMA_ENTRIES for entry in entries),
        tuple(
            key
            for key, value in top.items()
            if EMA_PREFIX.search(str(key)) and isinstance(value, Mapping) and key not in entries
        ),
        top if entries else {},
    )


def _entry_of_weights(content: Mapping[str, Any]) -> str | None:
    """One with a usual name, or else the only one that is all tensors."""
    named = [key for key in (*EMA_ENTRIES, *PLAIN_ENTRIES) if _holds_tensors(content.get(key))]
    others = [key for key, value in content.items() if _is_state(value)]
    return next(iter(named or (others if len(others) == 1 else ())), None)


def _is_state(entry: object) -> bool:
    return isinstance(entry, Mapping) and bool(entry) and all(map(torch.is_tensor, entry.values()))


def _holds_tensors(entry: object) -> bool:
    return isinstance(entry, Mapping) and any(torch.is_tensor(v) or _holds_tensors(v) for v in entry.values())


def read_weights(path: Path) -> dict[str, Tensor]:
    return open_weights(path).state


def load_into(network: torch.nn.Module, state: dict[str, Tensor], path: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split()[5:])[:200]
        hint = " If it was trained at another size, give that as its resolution." * ("pos_embed" in detail)
        raise InputError(f"{path} does not fit this architecture: {detail}{hint}") from error
