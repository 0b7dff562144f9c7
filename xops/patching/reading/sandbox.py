"""Runs a function on probes, and notes everything else that it reads.

The function sees each global, attribute and child module through a stand-in. That lets it change
nothing, and turns each read into a guard: a Python expression that is true as long as the read
would give the same. So a fusion notices when someone replaces code or changes a setting.
"""

import builtins
import dis
import functools
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from xops.nn.bypass import call_obstacle, parameter, replacement_obstacle
from xops.patching.reading.probes import OPERATIONS, Unsupported

_BUILTINS = {"isinstance", "getattr", "hasattr", "len", "int", "float", "tuple", "list", "zip"}
_BUILTINS |= {"range", "enumerate", "str", "bool", "dict", "slice", "min", "max", "abs"}
_HELPERS = (call_obstacle, parameter, replacement_obstacle)  # that guards call
_PLAIN_TYPES = (bool, int, float, str, torch.dtype, torch.Size, type(None))
_TORCH_FUNCTIONS = ("torch", "torch._C._nn", "torch.nn.functional", "torch.functional")


@dataclass(frozen=True, eq=False)
class Finding:
    """What some code computes, or a text that says why that cannot be fused."""

    result: Any
    holds: Callable[[Any, Any], bool]  # takes the module and its function


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN_TYPES


class Sandbox:
    """`place` is always the expression that finds a value, from `module` or `function`."""

    def __init__(self, module: object, function: object) -> None:
        self.names: dict[str, Any] = {helper.__name__: helper for helper in _HELPERS}
        self.roots = {"module": module, "function": function}
        self.guards: dict[str, None] = {}

    def tensor(self, value: Tensor, name: str, owner_place: str) -> Any:
        """The stand-in for a parameter or a buffer."""
        raise Unsupported(f"reads the tensor {name}")

    def call_child(self, child: nn.Module, name: str, args: tuple[Any, ...]) -> Any:
        """The result of one of the module's children, or None to run the child's own code."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        module, function = [self.enter(value, place) for place, value in self.roots.items()]
        return function(*args, **kwargs) if module is None else function(module, *args, **kwargs)

    def finding(self, recognise: Callable[[], Any]) -> Finding:
        """A new thread has none of the caller's autocast, transforms or tensor modes."""
        try:
            with ThreadPoolExecutor(1) as thread:
                result = thread.submit(recognise).result()
        except Unsupported as reason:
            result = str(reason)
        except Exception:
            result = "does something that xops cannot follow"
        # A function in plain Python, so that torch.compile sees each read too.
        names = dict(self.names)
        exec(
            f"def holds(module, function):\n try: return {' and '.join(self.guards) or True}\n"
            " except (AttributeError, KeyError): return False",
            names,
        )
        return Finding(result, names["holds"])

    def constant(self, value: object) -> str:
        name = f"constant_{id(value)}"
        self.names[name] = value
        return name

    def check(self, expression: str) -> bool:
        is_true = bool(eval(expression, self.names, self.roots))
        self.guards[f"({expression})" if is_true else f"not ({expression})"] = None
        return is_true

    def enter(self, value: Any, place: str) -> Any:
        """The stand-in for a value."""
        if value is None or type(value) is bool:
            self.check(f"{place} is {value}")
            return value
        if _is_plain(value):
            kind = self.constant(type(value))
            self.check(f"type({place}) is {kind} and {place} == {self.constant(value)}")
            return value
        if isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type):
            self.check(f"{place} is {self.constant(value)}")
            return self._enter_code(value)
        if isinstance(value, MethodType):
            function = self.enter(value.__func__, f"{place}.__func__")
            return MethodType(function, self.enter(value.__self__, f"{place}.__self__"))
        if type(value) is functools.partial and not value.args:
            self.check(f"len({place}.args) == 0 and len({place}.keywords) == {len(value.keywords)}")
            keywords = {
                key: self.enter(given, f"{place}.keywords[{key!r}]")
                for key, given in value.keywords.items()
            }
            function = self.enter(value.func, f"{place}.func")
            return functools.partial(function, **keywords)
        if not isinstance(value, nn.Module):  # whose class changes when it is patched or sharded
            self.check(f"type({place}) is {self.constant(type(value))}")
        return _StandIn(self, value, place)

    def _enter_code(self, value: Any) -> Any:
        if isinstance(value, ModuleType | type):
            return value if value is Tensor else _StandIn(self, value, self.constant(value))
        is_python = isinstance(value, FunctionType)
        home = value.__globals__.get("__name__") if is_python else value.__module__
        if home == "math" or (home in _TORCH_FUNCTIONS and value.__name__ in OPERATIONS):
            return value
        if home in _TORCH_FUNCTIONS or not is_python:
            raise Unsupported(f"uses {value.__name__}")
        for step in dis.get_instructions(value):
            is_outer = step.opname.endswith("GLOBAL") or step.argval in value.__code__.co_freevars
            if step.opname.startswith(("STORE", "DELETE")) and is_outer:
                raise Unsupported(f"sets {step.argval}")
        name, cells = self.constant(value), []
        for index, cell in enumerate(value.__closure__ or ()):
            content, place = cell.cell_contents, f"{name}.__closure__[{index}].cell_contents"
            is_code = isinstance(content, FunctionType | type)
            cells.append(self._enter_code(content) if is_code else self.enter(content, place))
        if not _is_plain((*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())):
            raise Unsupported("has a default argument that may change")
        scope = _Globals(self, value.__globals__)
        copy = FunctionType(value.__code__, scope, None, None, tuple(map(CellType, cells)))
        copy.__defaults__, copy.__kwdefaults__ = value.__defaults__, value.__kwdefaults__
        return copy

    def attribute(self, stand_in: "_StandIn", owner: Any, place: str, name: str) -> Any:
        is_module = isinstance(owner, nn.Module)
        if is_module and name in owner._modules:
            return self.enter(owner._modules[name], f"{place}._modules[{name!r}]")
        declared = inspect.getattr_static(type(owner), name, None)
        is_method = isinstance(declared, FunctionType) and not isinstance(owner, ModuleType | type)
        if is_method and self.check(f"{name!r} not in {place}.__dict__"):
            return MethodType(self.enter(declared, f"type({place}).{name}"), stand_in)
        if is_module and isinstance(declared, property):
            return self.enter(declared.fget, f"type({place}).{name}.fget")(stand_in)
        if not hasattr(owner, name):
            self.check(f"hasattr({place}, {name!r})")
            raise AttributeError(name)
        value = getattr(owner, name)
        if is_module and isinstance(value, Tensor):
            shape = self.constant(value.shape)
            self.check(f"parameter({place}, {name!r}).shape == {shape}")
            return self.tensor(value, name, place)
        return self.enter(value, f"{place}.{name}")

    def call(self, stand_in: "_StandIn", module: Any, place: str, args: Any, kwargs: Any) -> Any:
        if not isinstance(module, nn.Module):
            raise Unsupported(f"calls {getattr(module, '__name__', type(module).__name__)}")
        owner, _, key = place.rpartition("._modules")
        name = key.strip("[']") if owner else type(module).__name__
        is_child = owner == "module" and not kwargs
        if is_child and (result := self.call_child(module, name, args)) is not None:
            return result
        if not self.check(f"call_obstacle({place}) is None"):
            raise Unsupported(f"{name} {call_obstacle(module)}")
        # One guard, which holds in training and in evaluation alike if the probability is 0.
        if type(module) is nn.Dropout and self.check(f"replacement_obstacle({place}) is None"):
            if self.check(f"{place}.p and {place}.training"):
                raise Unsupported("has an active dropout")
            return args[0]
        # The `kernels` package turns transformers' functions into modules that call them.
        if type(module).__qualname__ == "_create_func_module.<locals>.Func":
            self.check(f"type({place}) is {self.constant(type(module))}")
            function = inspect.getclosurevars(type(module).forward).nonlocals["func"]
            return self._enter_code(function)(*args, **kwargs)
        forward = self.enter(type(module).forward, f"type({place}).forward")
        return forward(stand_in, *args, **kwargs)


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.sandbox, self.real = sandbox, real

    def __missing__(self, name: str) -> Any:
        if name not in self.real:
            if name not in _BUILTINS:
                raise Unsupported(f"uses {name}")
            return getattr(builtins, name)
        home = sys.modules.get(self.real.get("__name__", ""))
        if getattr(home, "__dict__", None) is self.real:
            place = f"{self.sandbox.constant(home)}.{name}"
        else:
            place = f"{self.sandbox.constant(self.real)}[{name!r}]"
        return self.sandbox.enter(self.real[name], place)


class _StandIn:
    def __init__(self, sandbox: Sandbox, value: object, place: str) -> None:
        object.__setattr__(self, "stands_for", (sandbox, value, place))

    def __getattribute__(self, name: str) -> Any:
        sandbox, value, place = object.__getattribute__(self, "stands_for")
        if name == "__class__":  # which isinstance() reads
            sandbox.check(f"type({place}) is {sandbox.constant(type(value))}")
            return type(value)
        if name == "__torch_function__":
            raise Unsupported(f"computes with a {type(value).__name__} that is no input")
        return sandbox.attribute(self, value, place, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sandbox, value, place = object.__getattribute__(self, "stands_for")
        return sandbox.call(self, value, place, args, kwargs)

    def __setattr__(self, name: str, _: object) -> NoReturn:
        raise Unsupported(f"sets {name}")

    def _refuse(self, *_: object) -> NoReturn:
        value = object.__getattribute__(self, "stands_for")[1]
        raise Unsupported(f"depends on the contents of a {type(value).__name__}")

    __bool__ = __eq__ = __ne__ = __len__ = __iter__ = __getitem__ = __str__ = _refuse


class Findings:
    """The latest ones for each function. Layers that are alike share one, and so one graph."""

    def __init__(self, find: Callable[[Any, Any], Finding]) -> None:
        self.find = find
        self.known: Callable[[Any], list[Finding]] = functools.lru_cache(256)(lambda _: [])

    def __call__(self, module: Any, function: Any) -> Finding:
        known = self.known(function)
        for finding in known:
            if finding.holds(module, function):
                return finding
        finding = self.find(module, function)
        known[:] = [finding, *known[:63]]
        return finding
