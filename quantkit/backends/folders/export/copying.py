"""A copy of the user's module to work on, so that theirs keeps its mode, device, type and state."""

import copy
from typing import Any

import torch

from quantkit.errors import ModelError


def float_copy(module: Any) -> Any:
    """In eval mode, on the CPU and in float32."""
    module = getattr(module, "_orig_mod", module)  # under torch.compile
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError(
            "PyTorch's exporter takes no TorchScript. Pass the module that it was made from, or the ONNX file that "
            "torch.onnx.export(..., dynamo=False) writes."
        )
    if any(weight.is_meta or torch.nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise ModelError("Some of the module's weights have no values, or are offloaded. Load it whole, and run it.")
    copies = {id(each): torch.nn.Parameter(as_float(each).clone(), requires_grad=False) for each in module.parameters()}
    for part in module.modules():
        # Pruning and weight_norm keep computed tensors, which deepcopy refuses.
        held = (*part.buffers(recurse=False), *vars(part).values())
        copies |= {
            id(each): as_float(each).clone() for each in held if torch.is_tensor(each) and id(each) not in copies
        }
    try:
        copied = copy.deepcopy(module, copies)
    except Exception as error:
        raise ModelError(f"The module cannot be copied ({error}). Pass torch.export.export(module, inputs).") from error
    for part in copied.modules():
        part.training = False  # the module of an exported program refuses eval()
    return copied if isinstance(copied, torch.fx.GraphModule) else copied.eval()


def as_float(tensor: Any) -> Any:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
