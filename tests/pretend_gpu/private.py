"""The private parts of PyTorch that the pretend GPU cannot do without."""

# Dynamo takes note of the functions in `torch.cuda` when it is imported, so that must happen before they
# are replaced. Optimizers and dispatch modes would import it later.
import torch._dynamo  # noqa: F401

# The only way to see each operator of a backward pass, which a graph must replay. It is documented under
# "Extending PyTorch", but has no public name.
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]
