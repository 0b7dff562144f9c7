"""Graphs that hold no autograd function, and exporters that know none of xops' ops."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import xops
from tests.calls import CALLS, Calling
from tests.support import step
from xops.testing import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

TRACERS = {
    "decomposed": lambda m, args: torch.export.export(m, args).run_decompositions().module(),
    "make_fx": lambda m, args: make_fx(m)(*args),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_of_inner_ops_trains(device, name, tracer):
    function, eager, make = CALLS[name]
    draws = [make(device, torch.bfloat16, t=72) for _ in range(8)]
    graph = TRACERS[tracer](Calling(function), tuple(draws[0].values()))
    assert "xops" in graph.code
    assert_matches(graph, eager, *draws)


def test_a_graph_of_inner_ops_trains_when_compiled(device):
    torch.compiler.reset()
    function, eager, make = CALLS["swiglu"]
    inputs = make(device, torch.bfloat16, t=72)
    graph = TRACERS["decomposed"](Calling(function), tuple(inputs.values()))
    assert_matches(torch.compile(graph, backend="aot_eager"), eager, inputs)


@pytest.mark.no_kernel
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.parametrize("name", CALLS)
def test_jit_trace(device, name):
    function, eager, make = CALLS[name]
    example, inputs = (make(device, torch.float32, t=72) for _ in range(2))
    traced = torch.jit.trace(Calling(function), tuple(example.values()))
    assert "xops::" not in str(traced.inlined_graph)
    saved = io.BytesIO(traced.save_to_buffer())
    actual, expected = step(torch.jit.load(saved), inputs), step(eager, inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def patched_dinov2():
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, use_swiglu_ffn=True
    )
    model = transformers.Dinov2Model(config)
    assert xops.patch(model).fused
    wrapper = Calling(lambda x: model(x).last_hidden_state)
    wrapper.model = model
    return wrapper, (1, 3, 224, 224)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: (torch.nn.Sequential(xops.RMSNorm(16), xops.SwiGLU(16, 40)), (3, 16)),
        patched_dinov2,
    ],
    ids=["modules", "DINOv2"],
)
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(build, dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    model, shape = build()
    path, x = str(tmp_path / "model.onnx"), torch.randn(shape)
    torch.onnx.export(model.eval(), (torch.randn(shape),), path, input_names=["x"], dynamo=dynamo)
    (actual,) = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(x), rtol=1e-4, atol=1e-4)
