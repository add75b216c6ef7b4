"""Guards beside other threads, and how they leave the dispatcher."""

import itertools
import math

import pytest
from support import run_script

import fptrap

torch = pytest.importorskip("torch")

PRELUDE = """
        import sys, threading, time, torch, fptrap
        from concurrent.futures import ThreadPoolExecutor

        x = torch.ones(2)

        def guarded():
            return torch._C._dispatch_has_kernel_for_dispatch_key("aten::log", "BackendSelect")

        def work_until_unguarded():
            while guarded():
                x.log()
"""


def output_of(folder, source):
    done = run_script(folder, PRELUDE + source, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


EDGES = [0.0, 1e-45, 1e-38, 0.5, 1.0, 1.5, 63.9, 89.0, 710.0, 2e9, 1e19, 2e19, 3e38]
UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt lgamma sin cos reciprocal"
CALLS = [(name, ()) for name in UNARY.split()]
CALLS += [("pow", (each,)) for each in (2, 3, -1, -3, 63, 0.5, -0.5, 2.0, 2.5, 4.0, -7.0, 100.0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_birth_passes_by_its_guard(on_host, dtype):
    numbers = EDGES + ([5e-324, 1e-300, 1e155, 1e308] if dtype == torch.float64 else [])
    wrong = []
    with on_host() as watch:
        for (name, arguments), number, sign, suffix in itertools.product(
            CALLS, numbers, (1, -1), ("", "_")
        ):
            x = torch.tensor([[1.0, 1.0], [1.0, sign * number]], dtype=dtype).t()
            result = getattr(x, name + suffix)(*arguments)
            if bool(watch.take()) == bool(result.isfinite().all()):
                wrong.append((name + suffix, arguments, sign * number))
    assert not wrong


def test_ops_run_without_the_gil(tmp_path):
    source = """
        torch.set_num_threads(2)
        # Its workers make autograd nodes, for which they need the GIL.
        model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.ConvTranspose2d(4, 4, 3))
        matrix, ticks = torch.ones(600, 600), []

        def tick():
            while True:
                ticks.append(1)
                time.sleep(0.0001)

        sys.setswitchinterval(1000)
        threading.Thread(target=tick, daemon=True).start()
        for marks in (False, True):
            with fptrap.enabled(marks=marks):
                model.double()(torch.randn(8, 4, 16, 16).double())
                seen = len(ticks)
                while len(ticks) == seen:
                    matrix @ matrix
                print("done")
    """
    assert output_of(tmp_path, source) == ["done"] * 2


def test_guards_go_at_once_if_the_threads_that_used_them_have_ended_or_wait(tmp_path):
    source = """
        pool, thread = ThreadPoolExecutor(1), threading.Thread(target=x.log)
        with fptrap.enabled():
            thread.start(), thread.join()
            pool.submit(x.log).result()
            while any(f.f_code.co_name not in ("_worker", "<module>")
                      for f in sys._current_frames().values()):
                time.sleep(0.001)
            print(guarded())
        print(guarded())
    """
    assert output_of(tmp_path, source) == ["True", "False"]


def test_guards_go_later_beside_a_thread_that_has_other_work(tmp_path):
    source = """
        def other_work():
            while True:
                time.sleep(0.001)

        with fptrap.enabled():
            threading.Thread(target=other_work, daemon=True).start()
        print(guarded())
        work_until_unguarded()
    """
    assert output_of(tmp_path, source) == ["True"]


@pytest.mark.parametrize("marks", [False, True])
def test_guards_go_under_threads_that_keep_training(tmp_path, marks):
    source = f"""
        def train():
            weight = torch.ones(8, 8, requires_grad=True)
            while not done:
                (weight @ weight).mul_(weight).log().half().sum().backward()

        done = False
        with ThreadPoolExecutor(3) as pool:
            running = [pool.submit(train) for _ in range(3)]
            for _ in range(3):
                with fptrap.enabled(marks={marks}):
                    time.sleep(0.02)
                work_until_unguarded()
            done = True
        print([each.result() for each in running])
    """
    assert output_of(tmp_path, source) == ["[None, None, None]"]


def test_guards_do_not_go_while_an_op_is_on_its_way_to_its_own(tmp_path):
    source = """
        from fptrap.adapters.torch.guards import IDLE_CALLS

        for _ in range(2):
            with fptrap.enabled(marks=True):
                pass
        weight = torch.ones(2, requires_grad=True)
        def pack(tensor):
            for _ in range(IDLE_CALLS):
                x.log()
            return tensor
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            print(weight.log().tolist())
        work_until_unguarded()
    """
    assert output_of(tmp_path, source) == ["[0.0, 0.0]"]


def test_a_dispatch_mode_sees_the_same_ops(watching):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    def run():
        x = torch.eye(2, requires_grad=True)
        with Log():
            (x.logdet() + x.to(torch.half).type_as(x).exp() % 2).sum().backward()

    seen = []
    run()
    expected, seen = seen, []
    with watching():
        run()
    assert seen == expected


def test_symbolic_sizes_pass_as_operands(watching):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def run():
        mode = FakeTensorMode(shape_env=ShapeEnv())
        size = mode.from_tensor(torch.ones(5), static_shapes=False).shape[0]
        whole = torch.ones(3, dtype=torch.int32, device="meta")
        results = whole // size, torch.div(whole, size, rounding_mode="floor"), whole * (size / 2)
        return [each.dtype for each in results]

    expected = run()
    with watching():
        assert run() == expected


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_the_program_puts_in_is_watched_and_may_go():
    x = torch.ones(2)
    with fptrap.enabled(on_fault="record") as watch:
        library = torch.library.Library("aten", "IMPL")
        library.impl("acosh", lambda tensor: torch.full_like(tensor, torch.nan), "CPU")
        x.acosh()
        library._destroy()
        assert x.acosh().tolist() == [0, 0]
    assert [fault.operation for fault in watch.faults] == ["aten::acosh"]


@pytest.mark.parametrize("inner", [{"backend": "flags"}, {"marks": True}, {"save": "saved"}])
def test_a_nested_watch_has_its_own_settings(inner, tmp_path, monkeypatch):
    from fptrap.adapters.torch.device import device

    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.LayerNorm(2), torch.tensor([-1.0, math.inf])
    with fptrap.enabled(on_fault="record") as outer:
        with fptrap.enabled(on_fault="record", **inner) as watch:
            assert ("cpu" in device.types) == ("marks" in inner)
            x.sqrt()
            model(x).sum().backward()
        x.log()
        assert not device.types
    assert [fault.operation for fault in outer.faults] == ["aten::log"]
    assert len(watch.faults) == 2 and "aten::sqrt" in [fault.operation for fault in watch.faults]
    assert bool(list(tmp_path.rglob("step.pt"))) == ("save" in inner)
