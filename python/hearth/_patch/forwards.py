"""Gives one module another `forward`. Its class, its parameters and its hooks stay as they are."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from hearth._library import DEVICES_WITH_KERNELS
from hearth._patch.report import FallbackWarning

# A module has this attribute while it is patched, and its value says what runs.
MARK = "_hearth_patch"
# The packages whose decorators the libraries put on their own methods.
OWN_WRAPPERS = ("torch", "kernels")
WAS_UNDONE = "the patch was undone"


@dataclass(frozen=True)
class Replacement:
    """How the modules of one class are patched."""

    description: str
    forward: Callable[..., Any]
    obstacle: Callable[[Any], str | None] = lambda module: None


def install(module: nn.Module, replacement: Replacement) -> None:
    if wraps_our_forward(module):
        _mark(module, replacement)
        return
    # Unlike a bound method, a partial survives both pickle and deepcopy.
    forward = partial(replacement.forward, module)
    # `Trainer` and `generate` read the signature, which `inspect` takes from `__wrapped__`.
    vars(forward).update(__wrapped__=MethodType(type(module).forward, module), __name__="forward")
    vars(module)["forward"] = forward
    _mark(module, replacement)


def _mark(module: nn.Module, replacement: Replacement) -> None:
    vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module, replacement.forward)
    vars(module)[MARK] = replacement.description


def remove(module: nn.Module) -> None:
    """If another library has wrapped the forward since, it stays, and calls the class's own."""
    if has_our_forward(module):
        del vars(module)["forward"]
    del vars(module)[MARK], vars(module)["_replicate_for_data_parallel"]


def _replicate(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """`nn.DataParallel` copies attributes, so a replica's forward would run the original."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    install(replica, Replacement(vars(module)[MARK], forward))
    return replica


def _is_ours(forward: object) -> bool:
    return (
        isinstance(forward, partial)
        and "__wrapped__" in vars(forward)
        and forward.func.__module__.startswith(__package__)
    )


def has_our_forward(module: nn.Module) -> bool:
    return _is_ours(vars(module).get("forward"))


def wraps_our_forward(module: nn.Module) -> bool:
    """Accelerate keeps the forward that it wraps in another attribute."""
    return has_foreign_forward(module) and any(map(_is_ours, vars(module).values()))


def foreign_source(method: object, kind: type) -> str | None:
    """The module that `method`, or a wrapper of it, comes from, unless that is of `kind`'s library.

    `functools.wraps` copies `__module__`, so this goes by each function's globals.
    """
    library = kind.__module__.partition(".")[0]
    while method is not None:
        function = getattr(method, "__func__", method)
        source: str = getattr(function, "__globals__", {}).get("__name__", "other code")
        if source.partition(".")[0] not in (library, *OWN_WRAPPERS):
            return source
        method = getattr(function, "__wrapped__", None)
    return None


def class_obstacle(module: nn.Module) -> str | None:
    kind = type(module)
    if not torch.compiler.is_compiling() and (source := foreign_source(kind.forward, kind)):
        return f"{kind.__name__}.forward was replaced by {source}"
    return None


def has_foreign_forward(module: nn.Module) -> bool:
    """Accelerate and others leave the class's own bound method behind when they unwrap."""
    forward = vars(module).get("forward")
    is_own = getattr(forward, "__func__", None) is type(module).forward
    return forward is not None and not is_own and not has_our_forward(module)


def has_hooks(module: nn.Module) -> bool:
    own = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any(len(hooks) > 0 for hooks in own)


def has_global_hooks() -> bool:
    shared = (
        all_modules._global_forward_hooks,
        all_modules._global_forward_pre_hooks,
        all_modules._global_backward_hooks,
        all_modules._global_backward_pre_hooks,
    )
    return any(len(hooks) > 0 for hooks in shared)


def is_plain_tensor(tensor: Tensor) -> bool:
    """Quantised and distributed tensors are subclasses."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def bypass_obstacle(name: str, child: Any, expected: type) -> str | None:
    """Why a kernel cannot do the work of `child` in its place, without calling it."""
    if type(child) is not expected:
        return f"its {name} is a {type(child).__module__}.{type(child).__name__}"
    module: Any = child
    if has_hooks(module) or has_global_hooks():
        return f"its {name} has a hook"
    if "forward" in module.__dict__ and MARK not in module.__dict__ and has_foreign_forward(module):
        return f"its {name} has a forward of its own"
    if hasattr(module, "weight") and not is_plain_tensor(module.weight):
        return f"the weight of its {name} is a {type(module.weight).__name__}"
    return class_obstacle(module)


def input_obstacle(module: nn.Module, x: Tensor) -> str | None:
    if MARK not in module.__dict__:
        return WAS_UNDONE
    if not is_plain_tensor(x):
        return "its input is sparse, nested or of a tensor subclass"
    if not x.is_floating_point():
        return f"its input has the type {x.dtype}"
    if x.device.type not in DEVICES_WITH_KERNELS:
        return f"this build of Hearth has no kernels for the device {x.device.type}"
    if not torch.compiler.is_compiling() and _is_transformed():
        return "the kernels have no rules for torch.func and forward-mode AD"
    return class_obstacle(module)


def _is_transformed() -> bool:
    in_forward_ad = torch.autograd.forward_ad._current_level >= 0
    return in_forward_ad or torch._C._are_functorch_transforms_active()


def warn_of(module: nn.Module, reason: str) -> None:
    if reason != WAS_UNDONE and not torch.compiler.is_compiling():
        message = f"a patched {type(module).__name__} runs its own code, since {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=1)


def fall_back(module: nn.Module, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    warn_of(module, reason)
    return type(module).forward(module, *args, **kwargs)
