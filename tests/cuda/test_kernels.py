"""What the renderer makes of a kernel, and that the stand-in notices when a kernel is wrong."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorkit as tk
from tensorkit import Ops
from tensorkit.graph.function import Function
from tensorkit.kernels.cells import cells
from tensorkit.kernels.cpu.targets import cpu_target
from tensorkit.kernels.cuda import compiler, render
from tensorkit.testing import assert_close
from tests.standin.cublas import load_real_library

RANDOM = np.random.default_rng(0)


def like_input(function):
    return tk.Operator(function.__name__, shape=lambda x: x, kernel=tk.kernel(function))


@pytest.fixture
def ptx(cupy):
    """The PTX of a function of one large matrix."""

    def of(function, dtype="float32"):
        plan = Function("f", lambda x: function(x)).plan(tk.empty((999, 4096), dtype, "cuda"))
        options = "-arch=compute_90", *compiler.NVRTC_OPTIONS
        sources = (each.source("cuda") for each in plan.launches)
        return "".join(compiler.run_nvrtc(cupy.cuda.nvrtc, s, options)[0].decode() for s in sources)

    return of


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8"])
def test_elementwise_work_moves_16_bytes_at_a_time(dtype, ptx):
    text = ptx(lambda x: x * x + x, dtype)
    for verb in ("ld", "st"):
        assert re.search(rf"{verb}\.global\.(v4\.\w32|v2\.\w64)", text)
    assert "fma" not in text and ".ftz" not in text


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_reductions_shuffle_and_use_no_atomics(axis, ptx):
    text = ptx(lambda x: Ops.sum_reduce(x, axis))
    assert "shfl.sync" in text and not re.search(r"\b(atom|red)\.", text)


def test_a_transpose_goes_through_shared_memory(ptx):
    assert "st.shared" in ptx(tk.transpose)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8"])
def test_packs_are_used_only_where_every_tensor_is_aligned(dtype, gpu):
    x = RANDOM.integers(0, 9, 1200).astype(dtype)
    source, target = gpu(x), tk.zeros(1200, dtype, "cuda")
    for first, second, third in [(0, 0, 0), (1, 0, 0), (0, 2, 0), (0, 0, 3), (16, 32, 48)]:
        out = target.set_zero()[third:][:1100]
        Ops.add(source[first:][:1100], source[second:][:1100], out=out)
        expected = np.pad(x[first:][:1100] + x[second:][:1100], (third, 100 - third))
        assert_close(target, expected, ulps=0)


@pytest.mark.skipif(cpu_target(None).name == "baseline", reason="this CPU target has no FMA")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_op_has_the_bits_of_the_cpu(dtype, gpu):
    random = np.random.default_rng(0)
    inputs = list(
        (random.normal(size=(3, 999)) * 2.0 ** random.integers(-20, 8, 999)).astype(dtype)
    )
    for op in (getattr(Ops, name) for name in Ops if not name.endswith("_reduce")):
        operands = inputs[: op.formula.arity]
        assert_close(op(*map(gpu, operands)), op(*operands), ulps=0)


def test_an_index_follows_its_element_into_a_pack(gpu):
    @like_input
    def plus_position(k, x, out):
        for _ in k.tasks():
            for i in k.lanes(x.shape[0]):
                out[i] = x[i] + i
            for i in k.lanes(x.shape[0]):
                out[i] = out[i] * x[x.shape[0] - 1 - i]

    x = np.arange(1000, dtype=np.int32)
    assert "load_packs" in plus_position.plan(gpu(x)).launches[0].source("cuda")
    assert plus_position(gpu(x)).tolist() == (2 * x * x[::-1]).tolist()


def test_a_lane_may_accumulate_in_memory(gpu):
    @like_input
    def folded(k, x, out):
        for _ in k.tasks(lanes=32):
            for i in k.lanes(x.shape[0]):
                out[i] = 0
            for i in k.lanes(x.shape[0]):
                out[k.lane] = out[k.lane] + x[i]

    x = np.arange(640.0)
    assert folded(gpu(x))[:32].tolist() == x.reshape(-1, 32).sum(0).tolist()


@pytest.mark.parametrize("lanes", [1, 2, 8, 32, 64, 256])
@pytest.mark.parametrize("scratch", [300, 3000, 30_000])
def test_tasks_of_any_width_have_their_own_scratch_and_reductions(lanes, scratch, gpu):
    @like_input
    def reversed_and_centred(k, x, out):
        for (row,) in k.tasks(x.shape[0], lanes=lanes):
            tile, total = k.scratch(scratch, x.dtype), k.variable(0.0, per_lane=True)
            for i in k.lanes(x.shape[1]):
                tile[scratch - 1 - i] = x[row, i]
                total.value += x[row, i]
            shared = k.reduce_lanes(Ops.add, total.value)
            k.barrier()
            for i in k.lanes(x.shape[1]):
                out[row, i] = tile[scratch - x.shape[1] + i] - shared

    x = RANDOM.integers(0, 99, (601 if lanes < 32 else 37, 70)).astype(float)
    expected = x[:, ::-1] - x.sum(1, keepdims=True)
    assert reversed_and_centred(gpu(x)).tolist() == expected.tolist()


def test_a_phase_whose_tasks_the_host_cannot_count(gpu):
    @like_input
    def copied(k, x, out):
        for (i,) in k.tasks(x.shape[0] << 0 ^ (x.shape[0] / 2 > 1e9)):
            out[i] = x[i]

    assert copied(gpu(np.arange(5000))).tolist() == list(range(5000))


def test_no_phase_runs_after_a_refusal(gpu):
    @like_input
    def positive(k, x, out):
        for (i,) in k.tasks(x.shape[0]):
            k.refuse(x[i] < 0)
        for (i,) in k.tasks(x.shape[0]):
            out[i] = x[i]

    out = tk.zeros(3, "int64", "cuda")
    with pytest.raises(ValueError, match="positive: its kernel refused"):
        positive(gpu(np.array([1, 2, -3])), out=out)
    assert out.tolist() == [0] * 3
    assert positive(gpu(np.array([1, 2, 3])), out=out).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (5, 3, 7), (1, 2, 16383), (10922, 3, 1), (1, 1, 2**15)]
)
def test_cells_divide_exactly_up_to_their_limit(shape, gpu):
    @like_input
    def positions(k, x, out):
        for _ in k.tasks():
            for a, b, c in cells(k, *x.shape):
                out[a, b, c] = a << 40 | b << 20 | c

    a, b, c = np.indices(shape)
    assert_close(positions(tk.empty(shape, "int64", "cuda")), a << 40 | b << 20 | c)


def test_a_gpu_newer_than_nvrtc_gets_ptx(cupy):
    context = type("Context", (), {"cupy": cupy, "capability": 990})
    source = Ops.neg.plan(tk.empty(3, device="cuda")).launches[0].source("cuda")
    assert b".visible .entry phase0" in compiler._image(context, source)


def test_what_nvrtc_refuses_is_reported_with_its_log(cupy):
    with pytest.raises(RuntimeError, match=r"(?s)broken: NVRTC.*undefined"):
        compiler.run_nvrtc(cupy.cuda.nvrtc, "// broken\nint x = y;", ["-arch=compute_90"])


PLANTED = {
    "no barrier": ("__syncthreads();", "", Ops.sum_reduce, "differ"),
    "a narrow mask": ("0xffffffffu", "0xffffu", Ops.sum_reduce, "mask|never reach"),
    "a divergent barrier": ("__syncthreads", "if (lane) __syncthreads", tk.transpose, "never"),
    "a misaligned pack": ("% 16 == 0", "% 4 == 0", lambda x: -x[0, 1:], "misaligned"),
    "no grid stride": ("gridDim.x *", "99999 *", Ops.neg, "differ"),
    "another type": ("double p", "long long p", lambda x: x * 1.5, "was given"),
}


@pytest.mark.parametrize(("old", "new", "function", "message"), PLANTED.values(), ids=PLANTED)
def test_the_stand_in_finds_a_planted_fault(old, new, function, message, machine, gpu, monkeypatch):
    def spoilt(code):
        rendered = render.render_cuda(code)
        assert old in rendered.source
        return render.Rendered(rendered.source.replace(old, new), rendered.entries)

    monkeypatch.setattr(compiler, "render_cuda", spoilt)
    monkeypatch.setattr(compiler, "from_memory", lambda key, load: load())
    x = np.random.default_rng(len(old + new)).integers(1, 99, (40, 600)).astype(np.float32)
    with pytest.raises(AssertionError, match=message):
        result = tk.compile(function)(gpu(x)).numpy()
        machine.finish()
        assert_close(result, function(x), ulps=0)


SANITIZED = """
    import numpy as np
    from tests import standin
    standin.install(sanitize=True)
    import tensorkit as tk
    from tensorkit import Ops
    from tests.standin.machine import MACHINE

    @tk.kernel
    def stray(k, x, out, *, step):
        for _ in k.tasks():
            tile = k.scratch(32, x.dtype)
            tile[k.lane + step[0]] = 1
            out[x.shape[0] - 1 + step[1], x.shape[1] - 1] = tile[0]

    step = {step}
    if any(step):
        op = tk.Operator("stray", shape=lambda x: x, kernel=lambda *xs: stray(*xs, step=step))
        op(tk.empty((1, 3), device="cuda")).numpy()
    for shape in [(1, 1), (33, 37), (3, 2051), (515, 3)]:
        x = np.random.default_rng(0).integers(1, 9, shape).astype(np.float32)
        for function in [
            lambda x: x * x + x[0],
            lambda x: tk.cast(x, "float16") + 1,
            tk.checked.transpose,
            tk.softmax,
            Ops.sum_reduce,
            lambda x: tk.argmax(x, axis=0),
            lambda x: tk.take(x, [0, -1], axis=0),
            lambda x: tk.cast(x[:9], "int32") @ tk.cast(x[:9], "int32").T,
            lambda x: tk.transform_path_backprop(
                tk.transform_path(x, time_aug=True, lead_lag=True), time_aug=True, lead_lag=True
            ),
        ]:
            expected = function(tk.view(x)).numpy()
            assert np.allclose(function(tk.view(x).to("cuda")).numpy(), expected)
    MACHINE.finish()
"""


@pytest.mark.parametrize(
    ("step", "report"),
    [((0, 0), None), ((97, 0), "global-buffer-overflow"), ((0, 1), "heap-buffer-overflow")],
    ids=["clean", "past shared memory", "past a tensor"],
)
def test_a_sample_under_address_sanitizer(step, report, machine, run_python):
    def find(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    def run():
        return run_python(
            SANITIZED.format(step=step),
            LD_PRELOAD=f"{find('libasan.so')} {find('libstdc++.so')}",
            # NVRTC finds its other half by its own run path, which the sanitizer's dlopen loses.
            LD_LIBRARY_PATH=Path(load_real_library("nvrtc")._name).parent,
            ASAN_OPTIONS="detect_leaks=0",
            PYTHONPATH=Path(__file__).parents[2],
        )

    if report is None:
        assert "AddressSanitizer" not in run().stderr
    else:
        with pytest.raises(AssertionError, match=report):
            run()
