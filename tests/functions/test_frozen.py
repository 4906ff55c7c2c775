"""A frozen model equals its model, under every transform, compiler and exporter."""

import copy
import io
import pickle
import re
import runpy
from functools import partial

import pytest
import torch
from gpytorch.kernels import MultitaskKernel, RFFKernel

import gpytorch_metric as gm

from ..processes import ROOT
from ..spaces.metric_catalogue import lattice
from .problems import MODELS, Subclass, assert_close, chordal, model_of, moments, points

ANY_COUNT = ({0: torch.export.Dim("points")},)


def on(space, kernel):
    x = points(12, space)
    return gm.MetricGP(x, torch.randn(12).double(), kernel, noise=0.1).eval()


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_the_model(name, device):
    model, x = model_of(name, device), points(3, device=device)
    frozen = model.freeze()
    x[0] = (model.train_inputs or [model.basis])[0].reshape(-1, 3)[0]
    expected = moments(model, x)
    assert not list(frozen.parameters())
    for twin in (frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert_close(torch.stack(twin(x)), expected, 1e-9)
    assert_close(frozen.mean(x), expected[0], 1e-9)
    assert_close(frozen.mean(x[1]), model(x[1]).mean, 1e-9)
    assert_close(torch.stack(torch.func.vmap(frozen)(x[None]))[:, 0], expected, 1e-9)
    slopes = torch.autograd.functional.jacobian(partial(moments, model), x)
    assert_close(torch.stack(torch.func.jacrev(frozen)(x)), slopes, 1e-7)


@pytest.mark.parametrize("name", ["plain", "tasks"])
def test_many_points_and_batches(name):
    model, x = model_of(name), points(10_000).view(2, -1, 3)
    assert_close(torch.stack(model.freeze()(x)), moments(model, x), 1e-9)


def structured(solver):
    line = gm.Euclidean(1)
    if solver == "KroneckerRoot":
        x = points(90)
        return gm.MetricGP(x, x, MultitaskKernel(chordal(), 3))
    if solver == "StateSpacePosterior":
        x = torch.arange(2100, dtype=torch.float64)[:, None] / 10
        return gm.MetricGP(x, x[:, 0].sin(), chordal(1.5, line), noise=0.01)
    x = torch.cartesian_prod(*[torch.linspace(0, 5, 46, dtype=torch.float64)] * 2)
    kernel = chordal(2.2, line, active_dims=[0]) * chordal(2.2, line, active_dims=[1])
    return gm.MetricGP(x, x.sum(1).sin(), kernel, noise=0.01)


@pytest.mark.parametrize("solver", ["KroneckerRoot", "StateSpacePosterior", "TablePosterior"])
def test_structured_solvers(solver):
    model = structured(solver).eval()
    x, posterior = model.train_inputs[0][:3] * 1.0001, model.current_posterior()
    assert solver in (type(posterior).__name__, type(posterior.whitener.factor).__name__)
    assert_close(torch.stack(model.freeze()(x)), moments(model, x), 1e-8)
    slopes = torch.autograd.functional.jacobian(lambda rows: model(rows).mean, x)
    assert_close(torch.func.jacfwd(lambda rows: model(rows).mean)(x), slopes, 1e-7)


def test_it_is_detached_from_the_model_and_leaves_its_mode():
    model, x = model_of("subclass").train(), points(3)
    frozen = model.freeze()
    assert model.training
    before = moments(model.eval(), x)
    model.kernel.outputscale, model.level.bias.data = 9.0, model.level.bias + 1
    model.observe(x, x[:, 0])
    assert_close(torch.stack(frozen.train()(x)), before, 1e-9)
    assert not frozen.mean(x).requires_grad


def test_casts_and_loaded_states_take_effect(device):
    first, second, x = model_of("learned nu"), model_of("learned nu"), points(3)
    second.covar_module.base_kernel.lengthscale = 2.0
    frozen = first.freeze()
    frozen.load_state_dict(second.freeze().state_dict())
    assert_close(torch.stack(frozen.to(device)(x.to(device))).cpu(), moments(second, x), 1e-9)
    single = torch.stack(frozen.float()(x.to(device, torch.float32)))
    assert single.dtype == torch.float32
    assert_close(single.cpu(), moments(second, x), 1e-4)


@pytest.mark.parametrize("level", [0.0, 1e9])
def test_results_have_the_type_of_the_models(level):
    x = points(12)
    model = gm.MetricGP(x, x[:, 0] + level, chordal(), mean=level).eval()
    assert model.freeze().mean(x.float()).dtype == model(x.float()).mean.dtype


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(-2, keepdim=True)


REFUSED = {
    "neighbours": lambda x: gm.LocalGP(x, x[:, 0], chordal()),
    "solver of its own": lambda x: Subclass(x, x[:, 0], RFFKernel(8)),
    "among other points": lambda x: Subclass(x, x[:, 0], chordal(space=gm.Euclidean(3)), Centred()),
    "NumPy": lambda x: gm.MetricGP(
        torch.arange(12.0), x[:, 0], gm.IntrinsicMaternKernel(gm.Graph(weights=lattice(46, 46)), 2)
    ),
    "cannot be frozen": lambda x: gm.MetricGP(x, x[:, 0], chordal(), mean=lambda x: x.numpy()[..., 0]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_says_what_can_be_frozen(cause):
    with pytest.raises(TypeError, match=f"{cause}.* takes a MetricGP"):
        REFUSED[cause](points(12)).freeze()


def test_an_array_is_refused_by_name():
    with pytest.raises(TypeError, match="takes a tensor"):
        model_of("trend").freeze()(points(3).numpy())


def test_without_data():
    with pytest.raises(ValueError, match="holds no points"):
        gm.MetricGP(None, None, chordal()).freeze()
    model, x = gm.RecursiveGP(chordal(), points(5), 2.0, 0.1), points(3)
    assert_close(torch.stack(model.freeze()(x)), moments(model, x), 1e-12)


@pytest.mark.parametrize("name", ["learned nu", "trend", "subclass"])
def test_one_compiled_graph(name):
    model, x = model_of(name), points(3)
    torch.compiler.reset()
    compiled = torch.compile(model.freeze(), fullgraph=True, backend="aot_eager")
    assert_close(torch.stack(compiled(x)), moments(model, x), 1e-9)


@pytest.mark.parametrize("name", ["intrinsic", "recursive"])
def test_an_export_takes_any_number_of_points(name):
    model, x = model_of(name), points(5)
    exported = torch.export.export(model.freeze(), (points(2),), dynamic_shapes=ANY_COUNT).module()
    for rows in (x, x[:1]):
        assert_close(torch.stack(exported(rows)), moments(model, rows), 1e-9)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_a_trace_can_be_saved():
    model, x, file = model_of("learned nu"), points(5), io.BytesIO()
    torch.jit.save(torch.jit.trace(model.freeze(), points(1)), file)
    assert_close(torch.stack(torch.jit.load(io.BytesIO(file.getvalue()))(x)), moments(model, x), 1e-9)


@pytest.mark.parametrize("space", [gm.SpecialEuclidean(3), gm.Sphere(2)], ids=["chordal", "intrinsic"])
def test_onnx(space):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    kernel = gm.IntrinsicMaternKernel(space) if space.width == 3 else chordal(space=space)
    model, x = on(space, kernel), points(5, space)
    program = torch.onnx.export(model.freeze(), (x[:2].clone(),), dynamic_shapes=ANY_COUNT, verbose=False)
    found = runtime.InferenceSession(program.model_proto.SerializeToString()).run(None, {"x": x.numpy()})
    assert_close(torch.stack(list(map(torch.from_numpy, found))), moments(model, x), 1e-5)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch exports no forward mode")
def test_the_example_steers_better_with_its_export(capsys):
    try:
        runpy.run_path(str(ROOT / "examples" / "steering.py"))
    finally:
        torch.set_default_dtype(torch.float32)
    ignoring, learned = map(float, re.findall(r"RMSE ([\d.]+)", capsys.readouterr().out))
    assert learned < ignoring / 3
