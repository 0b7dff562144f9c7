"""RMSNorms, and the decoder layers whose residual adds they take in."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from xops.functional.autocast import autocast_dtype
from xops.functional.rms_norm import forked_rms_norm, rms_norm
from xops.nn.bypass import call_obstacle, parameter, tensor_obstacle
from xops.patching.fusion import (
    OTHER_ARGUMENTS,
    SWITCHED_OFF,
    Fusion,
    Module,
    find_by_rewriting,
    has_fused_forward,
    installed,
    own_forward,
)
from xops.patching.mlp import GatedMlp
from xops.patching.reading.norms import NormForm, find_norm
from xops.patching.reading.residuals import join_residuals
from xops.patching.reading.sandbox import Finding

_Call = tuple[NormForm, Any, torch.dtype]  # the form, the weight and the result's dtype


class Norm(Fusion):
    def find(self, module: Module, forward: FunctionType) -> Finding:
        return find_norm(module, forward)

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        form = self.form(module, forward) if self.config.norm else SWITCHED_OFF
        return {"norm": form if isinstance(form, str) else None}

    def read(self, module: Module, forward: Any, x: Tensor, dtype: torch.dtype) -> _Call | str:
        """For an input of x's shape and device, and this dtype."""
        form = self.form(module, forward) if self.config.norm else SWITCHED_OFF
        if isinstance(form, str):
            return form
        weight, pair = None, (dtype, dtype)
        if form.weight:
            weight = parameter(module, form.weight)
            if reason := tensor_obstacle(weight):
                return reason
            if weight.shape != x.shape[-1:] or weight.device != x.device:
                return "has an input that does not fit its weight"
            pair = dtype, weight.dtype
        elif tensor_obstacle(x):
            return f"has a {type(x).__name__} as its input"
        result_dtype = form.result_dtypes.get(pair)
        if result_dtype is None or (pair in form.changed_by_autocast and autocast_dtype(x)):
            return f"treats {dtype} in a way of its own"
        return form, weight, result_dtype

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        call: _Call | str = OTHER_ARGUMENTS
        if not kwargs and len(args) == 1 and isinstance(x := args[0], Tensor):
            call = self.read(module, forward, x, x.dtype)
        if isinstance(call, str):
            self.count("norm", call)
            return forward(module, *args, **kwargs)
        self.count("norm")
        form, weight, dtype = call
        if dtype is x.dtype:
            return rms_norm(x, weight, form.eps, offset=form.offset)
        wide = x.to(torch.promote_types(x.dtype, dtype))
        return rms_norm(wide, weight, form.eps, offset=form.offset).to(dtype)


def _norm_obstacle(norm: Module) -> str | None:
    if type(installed(norm)) is not Norm or not has_fused_forward(norm):
        return "is not a fused norm"
    return call_obstacle(norm)


def _read_norm(norm: Module, x: Tensor, dtype: torch.dtype) -> _Call | str:
    call = _norm_obstacle(norm) or installed(norm).read(norm, own_forward(norm), x, dtype)
    return "changes its input's dtype" if not isinstance(call, str) and call[2] != dtype else call


class DecoderLayer(Fusion):
    """Runs the layer's own forward, in which each norm of the residual stream does more.

    An add just before the norm joins it, and so do the backward's adds. The add after the MLP
    joins that instead: its norm is in the next layer, which hooks, checkpointing and sharding treat
    as a unit.
    """

    def find(self, module: Module, forward: FunctionType) -> Finding:
        fusions = {name: installed(child) for name, child in module.named_children()}
        norms, mlps = (
            tuple(name for name, fusion in fusions.items() if isinstance(fusion, kind))
            for kind in (Norm, GatedMlp)
        )
        return find_by_rewriting(forward, join_residuals, norms, mlps)

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        form = self.form(module, forward) if self.config.norm else SWITCHED_OFF
        if isinstance(form, str):
            return {"residual add": form}
        for name in form.found:
            norm = module._modules[name]
            reason = _norm_obstacle(norm) or installed(norm).form(norm, own_forward(norm))
            if isinstance(reason, str):
                return {"residual add": f"{name} {reason}"}
        return {"residual add": None}

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        form = self.form(module, forward) if self.config.norm else SWITCHED_OFF
        if isinstance(form, str):
            self.count("residual add", form)
            return forward(module, *args, **kwargs)
        return form.function(module, *args, **kwargs)

    def fork(self, layer: Module, name: str, x: Any) -> Any:
        """The norm, and x."""
        norm = layer.__dict__["_modules"].get(name)
        call = _read_norm(norm, x, x.dtype) if norm is not None and isinstance(x, Tensor) else ""
        if isinstance(call, str):
            return getattr(layer, name)(x), x
        installed(norm).count("norm")
        form, weight, _ = call
        return forked_rms_norm(x, weight, form.eps, form.offset)

    def add_and_normalise(self, layer: Module, name: str, residual: Any, x: Any) -> Any:
        """The norm of the sum, and the sum."""
        norm, call = layer._modules.get(name), "follows a sum of other things than like tensors"
        found: _Call | str = call
        is_alike = isinstance(x, Tensor) and isinstance(residual, Tensor)
        if norm is not None and is_alike and x.shape == residual.shape:
            dtype = x.dtype
            if dtype is not residual.dtype:
                dtype = torch.promote_types(dtype, residual.dtype)
            found = _read_norm(norm, x, dtype)
        if isinstance(found, str):
            self.count("residual add", f"{name} {found}")
            total = residual + x
            return getattr(layer, name)(total), total
        self.count("residual add")
        installed(norm).count("norm")
        form, weight, _ = found
        if x.dtype is not residual.dtype:
            x, residual = x.to(dtype), residual.to(dtype)
        return rms_norm(x, weight, form.eps, offset=form.offset, residual=residual)

    def add_mlp(self, layer: Module, name: str, residual: Any, x: Any) -> Any:
        """residual + mlp(x)."""
        mlp = getattr(layer, name)
        fusion = installed(mlp)
        if type(fusion) is GatedMlp and has_fused_forward(mlp) and not call_obstacle(mlp):
            total = fusion.run_and_add(mlp, own_forward(mlp), x, residual)
            if total is not None:
                return total
        return residual + mlp(x)
