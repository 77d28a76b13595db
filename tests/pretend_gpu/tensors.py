"""Every call of PyTorch passes through `OnCards`, which holds it to a GPU's rules and runs it on the host."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pretend_gpu.machine import HOST, storage_of

# These need a value on the host, if only to know the shape of their result.
WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
# These take tensors of several devices, and their result is on that of the first.
MIXING = {"copy_", "view_as", "expand_as", "__deepcopy__"}
# These touch no values. The last three are how `Module.to` moves a parameter.
UNCHECKED = {"__len__", "size", "dim", "numel", "__set__", "_parse_to", "_has_compatible_shallow_copy_type"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
BFLOAT16_FROM = (8, 0)  # the compute capability


class OnCards(TorchFunctionMode):
    """PyTorch switches a mode off while it handles a call, so the code in here sees plain CPU tensors."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in UNCHECKED:
            return function(*args, **kwargs)
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return self.move(name, args[0], list(args[1:]), kwargs)
        if name == "pin_memory":
            return args[0].clone()
        return self.compute(name, function, args, kwargs)

    def attribute(self, getter, tensor):
        card, value = self.machine.card_of(tensor), getter(tensor)
        if not card:
            return value
        if isinstance(value, Tensor):  # a gradient, which its backward pass made out of our sight
            self.machine.place(value, card)
        untrue = {"device": card.device, "is_cuda": True, "is_cpu": False}
        return untrue.get(getattr(getter.__self__, "__name__", None), value)

    def move(self, name, tensor, args, kwargs):
        machine = self.machine
        source = target = machine.card_of(tensor)
        if name != "to":
            target = (
                None if name == "cpu" else machine.card(args.pop() if args else kwargs.pop("device", None))
            )
        elif args and isinstance(args[0], Tensor):
            target = machine.card_of(args[0])
        elif args and isinstance(args[0], str | int | torch.device):
            target = machine.card(args[0])
            args[0] = HOST if target else args[0]
        elif kwargs.get("device") is not None:
            target = machine.card(kwargs["device"])
            kwargs["device"] = HOST if target else kwargs["device"]

        moved = tensor.to(*args, **kwargs)
        if target is not source:
            moved = moved.clone() if moved is tensor else moved
            if not (source and target) and not kwargs.get("non_blocking"):
                machine.wait_for_host()
        if target:
            target.check_alive()
            machine.place(moved, target)
        return moved

    def compute(self, name, function, args, kwargs):
        machine = self.machine
        inputs = [(tensor, machine.card_of(tensor)) for tensor in tensors_in([args, kwargs])]
        card = self.card_for(name, args, inputs)
        if kwargs.get("device") is not None:
            card = machine.card(kwargs["device"])
            kwargs["device"] = HOST if card else kwargs["device"]
        if not card:
            if any(source for _, source in inputs):  # it is copied to the host
                machine.wait_for_host()
            return function(*args, **kwargs)

        self.check(name, card, args, kwargs)
        result = function(*args, **kwargs)
        if name in FROM_HOST_DATA and not any(source for _, source in inputs):
            machine.wait_for_host()
            result = result.clone()  # or it might share its memory with that data
        on_host = {id(storage_of(tensor)) for tensor, source in inputs if not source}
        for tensor in tensors_in([result]):
            if id(storage_of(tensor)) not in on_host:
                machine.place(tensor, card)
        self.check_cudnn(name, card, args, result)
        return result

    def card_for(self, name, args, inputs):
        """The one that does the work; None for the host."""
        machine = self.machine
        if name in MIXING:
            return machine.card_of(args[0])
        if name in ("__getitem__", "__setitem__"):
            return self.card_for_indexing(*args)
        cards = {card for tensor, card in inputs if card or tensor.ndim}  # a host's scalar goes with any
        if len(cards) > 1:
            found = " and ".join(sorted(str(card.device if card else HOST) for card in cards))
            machine.forbid(f"Expected all tensors to be on the same device, but {name} found {found}")
        return next(iter(cards), None)

    def card_for_indexing(self, tensor, index, values=None):
        machine, card = self.machine, self.machine.card_of(tensor)
        indices = [part for part in tensors_in([index]) if part.ndim]
        if any(machine.card_of(part) not in (card, None) for part in indices):
            machine.forbid("indices should be either on cpu or on the same device as the indexed tensor")
        if indices and isinstance(values, Tensor) and values.ndim and machine.card_of(values) is not card:
            machine.forbid("Expected all tensors to be on the same device, but index_put_ found two")
        if card and index_waits(machine, index):
            machine.wait_for_host()
        return card

    def check(self, name, card, args, kwargs):
        machine = self.machine
        card.check_alive()
        if name in ("numpy", "__array__"):
            machine.forbid(f"can't convert {card.device} device type tensor to numpy")
        if kwargs.get("generator"):
            machine.forbid("Expected a 'cuda' device type for generator but found 'cpu'")
        from_host = name == "copy_" and not machine.card_of(args[1]) and not kwargs.get("non_blocking")
        if name in WAITING or name == "new_tensor" or from_host or (name == "where" and len(args) == 1):
            machine.wait_for_host()

    def check_cudnn(self, name, card, args, result):
        if name == "conv2d" and result.dtype == torch.bfloat16 and card.capability < BFLOAT16_FROM:
            self.machine.forbid("cuDNN has no bfloat16 convolution for this card")
        if name in RECURRENT and torch.backends.cudnn.enabled and result[0].requires_grad:
            _has_biases, training, *_ = (value for value in args if isinstance(value, bool))
            if not training:
                message = "cudnn RNN backward can only be called in training mode"
                for output in result:
                    output.register_hook(lambda gradient: self.machine.forbid(message))


def index_waits(machine, index):
    """A mask must be counted, a list or a host's tensor copied over, and a single place read."""
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, list):
            return True
        if isinstance(part, Tensor):
            on_card, single = bool(machine.card_of(part)), not part.ndim
            if part.dtype == torch.bool or (single if on_card else not single):
                return True
    return False


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, dict):
            yield from tensors_in(value.values())
