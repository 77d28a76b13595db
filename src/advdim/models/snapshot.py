"""All that a model could change about itself in a pass, recorded so that it can be put back."""

import inspect
from collections import deque
from contextlib import suppress
from functools import partial
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Container = dict[Any, Any] | list[Any] | deque[Any] | CellType


class SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.memory, self.values = tensor, tensor.data, tensor.data.clone()
        self.requires_grad = tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None

    def changed(self) -> bool:
        return not _same(self.tensor.data, self.values) or (
            self.tensor.is_leaf and self.tensor.grad is not self.grad
        )

    def restore(self) -> None:
        if not _same(self.tensor.data, self.values):
            self.memory.copy_(self.values)
            self.tensor.data = self.memory  # the model may have pointed it elsewhere
        if self.tensor.is_leaf:
            self.tensor.requires_grad = self.requires_grad
            self.tensor.grad = self.grad


class SavedContainer:
    def __init__(self, container: Container) -> None:
        self.container, self.items = container, _items(container)
        self.keys = list(container) if isinstance(container, dict) else []

    def changed(self) -> bool:
        return list(map(id, _items(self.container))) != list(map(id, self.items))

    def restore(self) -> None:
        if not self.changed():
            return
        if isinstance(self.container, CellType):
            if self.items:
                self.container.cell_contents = self.items[0]
        elif isinstance(self.container, dict):
            self.container.clear()
            self.container.update(zip(self.keys, self.items, strict=True))
        else:
            self.container.clear()
            self.container.extend(self.items)


class Snapshot:
    """Of the tensors, attributes and optimizers that a model holds, or that a function refers to."""

    def __init__(self, model: Any) -> None:
        self._held = _reachable(model)
        self._tensors = [SavedTensor(item) for item in self._held if _is_plain_tensor(item)]
        self._containers = [
            SavedContainer(item) for item in self._held if isinstance(item, dict | list | deque | CellType)
        ]

    def holds(self, kind: type) -> bool:
        return any(isinstance(item, kind) for item in self._held)

    def tensors_changed(self) -> bool:
        """In their values or their gradients."""
        return any(saved.changed() for saved in self._tensors)

    def attributes_changed(self) -> bool:
        return any(saved.changed() for saved in self._containers)

    def restore(self) -> None:
        for container in self._containers:
            container.restore()
        for tensor in self._tensors:
            tensor.restore()


def _same(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def _is_plain_tensor(item: object) -> bool:
    """Other kinds, such as sparse, int8 or not yet initialized ones, cannot all be copied or compared."""
    if not isinstance(item, Tensor) or type(item) not in (Tensor, nn.Parameter):
        return False
    return item.layout == torch.strided and not (item.is_quantized or item.is_meta or item.is_inference())


def _items(container: Container) -> list[Any]:
    if isinstance(container, CellType):
        with suppress(ValueError):  # a variable that has no value yet
            return [container.cell_contents]
        return []
    return list(container.values() if isinstance(container, dict) else container)


def _reachable(model: Any) -> list[Any]:
    found, waiting = dict[int, Any](), [model]
    while waiting:
        item = waiting.pop()
        if id(item) not in found:
            found[id(item)] = item
            waiting += _held_by(item)
    return list(found.values())


def _held_by(item: Any) -> list[Any]:
    """Only what can compute is looked into: loggers, data sets and the like lead everywhere."""
    if isinstance(item, Tensor):
        return [item.grad] if _is_plain_tensor(item) and item.is_leaf else []
    if isinstance(item, dict | list | deque | CellType):
        return _items(item)
    if isinstance(item, tuple):
        return list(item)
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if inspect.ismethod(item):
        return [item.__func__, item.__self__, getattr(item.__self__, "__dict__", None)]
    if inspect.isfunction(item):
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item), *_globals_of(item)]
    if isinstance(item, Optimizer | LRScheduler) or (callable(item) and not inspect.isclass(item)):
        return [getattr(item, "__dict__", None)]
    return []


def _globals_of(function: Any) -> list[Any]:
    """Those that it names, except the functions of other files, which would lead through whole libraries."""
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [
        item for item in named if not inspect.isfunction(item) or item.__globals__ is function.__globals__
    ]
