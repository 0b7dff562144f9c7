"""What each process checks. `test_ranks.py` starts them, on the device that argv names."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import xops
from tests.inputs import mlp_inputs, norm_inputs
from tests.references import eager_norm, eager_swiglu, fused_norm
from tests.support import ops_run, step


def assert_same(actual, expected):
    whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in actual]
    torch.testing.assert_close(whole, list(expected), rtol=1e-4, atol=2e-5)


def spread(inputs, mesh, dims):
    return {
        name: distribute_tensor(
            value.detach(), mesh, [Shard(dims[name]) if name in dims else Replicate()]
        ).requires_grad_()
        for name, value in inputs.items()
    }


def whole_step(function, inputs, dy):
    return step(lambda *args: function(*args).full_tensor(), inputs, dy)


def tensor_parallel_mlp(mesh):
    inputs = mlp_inputs(mesh.device_type, torch.float32, t=(3, 7), h=77)
    expected = step(eager_swiglu, inputs)
    by_hidden = {"w1": 0, "w2": 0, "w3": 1, "b1": 0, "b2": 0}
    for dims in (by_hidden, by_hidden | {"x": 1}, {"x": 0}):
        shards = spread(inputs, mesh, dims)
        assert_same(whole_step(xops.swiglu, shards, expected[0].cos()), expected)

    shards = spread(inputs, mesh, by_hidden) | {"b3": None}
    with CommDebugMode() as traffic:
        assert xops.swiglu(**shards).placements[0].is_partial()
    assert traffic.get_total_counts() == 0
    with pytest.raises(ValueError, match="w3 has placements"):
        xops.swiglu(**spread(inputs, mesh, by_hidden | {"w3": 0}))
    with pytest.raises(TypeError, match="x must be a DTensor"):
        xops.swiglu(**shards | {"x": inputs["x"]})


def sequence_parallel_norm(mesh):
    inputs = norm_inputs(mesh.device_type, torch.float32, (3, 7, 40), residual="contiguous")
    expected = step(lambda *args: torch.mul(*eager_norm(*args)), inputs)
    for dims in ({"x": 1, "residual": 1}, {"x": 2, "residual": 1}):
        shards = spread(inputs, mesh, dims)
        actual = whole_step(lambda *a: torch.mul(*fused_norm(*a)), shards, expected[0].cos())
        assert_same(actual, expected)
    with CommDebugMode() as traffic:
        assert xops.rms_norm(shards["residual"], shards["weight"]).placements == (Shard(1),)
    assert traffic.get_total_counts() == 0


def sharded_weights(mesh):
    from tests.patching.models import assert_trains_alike, causal_lm, patched

    model = causal_lm("mistral", mesh.device_type)
    twin = patched(model)
    styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(twin.model.layers[0].mlp, mesh, styles | {"down_proj": RowwiseParallel()})
    for m in (model, twin):
        m.model.layers[0].mlp.requires_grad_(False)
    assert_trains_alike(model, twin)


def data_parallel(mesh):
    from tests.patching.models import batch, causal_lm, gradients, patched

    def sharded(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model

    def sharded_as_trainer_does(model):
        for unit in (*model.model.layers, [model.model.norm, model.lm_head], model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        return model

    def sharded_first(model):
        xops.unpatch(model)
        xops.patch(sharded(model))
        return model

    def ddp(model):
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    model = causal_lm("qwen3", mesh.device_type)
    parts = [batch(mesh.device_type) for _ in range(mesh.size())]
    own = parts[mesh.get_rank()]
    for extra in (lambda _: 0, lambda z: z.square().mean(), lambda z: z.logsumexp(-1).mean()):
        model.zero_grad()
        for outputs in (model(**part) for part in parts):
            ((outputs.loss + extra(outputs.logits)) / len(parts)).backward()
        for wrap in (ddp, sharded, sharded_as_trainer_does, sharded_first):
            twin = wrap(patched(model))
            twin.zero_grad()

            def run(twin=twin, extra=extra):
                outputs = twin(**own)
                (outputs.loss + extra(outputs.logits)).backward()
                assert_same([outputs.logits.detach() + 0], [model(**own).logits.detach()])

            ran = ops_run(run)
            assert (ran["xops.gated_mlp_forward"], ran["xops.projections_forward"]) == (2, 4)
            assert ran["xops.cross_entropy_forward"] == 1
            assert_same(gradients(twin).values(), gradients(model).values())


def adapters(mesh):
    from tests.patching.adapted import adapted
    from tests.patching.models import batch, causal_lm, gradients, patched

    def sharded(model):
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    def checkpointed(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return sharded(model)

    model = adapted(causal_lm("qwen3", mesh.device_type)).train()
    parts = [batch(mesh.device_type) for _ in range(mesh.size())]
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded, checkpointed):
        model.zero_grad()
        twin = wrap(patched(model))
        for part in parts:
            (model(**part).loss / len(parts)).backward()
        ran = ops_run(lambda twin=twin: twin(**parts[mesh.get_rank()]).loss.backward())
        assert ran["xops.gated_mlp_forward"] == 2
        assert ran["xops.projections_forward"] == (8 if wrap is checkpointed else 4)
        assert_same(gradients(twin).values(), gradients(model).values())


def experts(mesh):
    from tests.patching.architectures import batch_for, build
    from tests.patching.models import gradients, patched

    for model_type in ("qwen3_moe", "gpt_oss"):
        model = build(model_type).to(mesh.device_type)
        parts = [batch_for(model_type, mesh.device_type) for _ in range(mesh.size())]
        twin = patched(model)
        for module in (*twin.model.layers, twin):
            fully_shard(module, mesh=mesh)
        for part in parts:
            (model(**part).loss / len(parts)).backward()
        own = parts[mesh.get_rank()]
        ran = ops_run(lambda twin=twin, own=own: twin(**own).loss.backward())
        assert ran["xops.experts_forward"] == len(model.model.layers)
        assert_same(gradients(twin).values(), gradients(model).values())


def padding(mesh):
    """One rank's batch has none, so the ranks take different paths."""
    from tests.patching.batches import LENGTH, outcomes, padded
    from tests.patching.models import batch, causal_lm, gradients, patched

    def sharded(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    kinds = ["full_attention", "sliding_attention"]
    model = causal_lm("qwen3", mesh.device_type, layer_types=kinds).train()
    parts = [padded("both", mesh.device_type), batch(mesh.device_type)][: mesh.size()]
    for part in parts:
        (model(**part).loss / len(parts)).backward()
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        twin = patched(model)
        twin.zero_grad()
        twin.gradient_checkpointing_enable({"use_reentrant": False})
        wrapped = wrap(twin)
        wrapped(**parts[mesh.get_rank()]).loss.backward()
        assert outcomes(twin) == (set() if mesh.get_rank() else {None})
        assert_same(gradients(twin).values(), gradients(model).values())

    everything = torch.ones(4, 1, LENGTH, LENGTH, dtype=torch.bool, device=mesh.device_type)
    sys.modules[type(model).__module__].create_sliding_window_causal_mask = lambda **_: everything
    with pytest.raises(RuntimeError, match="skip_padding=False"):
        twin(**parts[0])


if __name__ == "__main__":
    device = sys.argv[1]
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    ranks = init_device_mesh(device, (dist.get_world_size(),))
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        globals()[name](ranks)
    dist.destroy_process_group()
    if device == "cpu":
        # gloo's threads outlive the group, and abort if they free a tensor as Python shuts down.
        os._exit(0)
