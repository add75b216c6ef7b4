"""Losses, optimizers and GradScaler, in the user's loop and in a library's."""

import math

import pytest

import fptrap

torch = pytest.importorskip("torch")
nn = torch.nn

TRAINER = """
import torch

class Trainer:
    def __init__(self, model, loss, batches, **adam):
        self.model, self.loss, self.batches, self.steps = model, loss, batches, 0
        self.optimizer = torch.optim.Adam(model.parameters(), **adam)

    def train(self):
        for batch in self.batches():
            self.optimizer.zero_grad()
            self.loss(self.model(batch)).backward()
            self.optimizer.step()
            self.steps += 1

def log_loss(output):
    return output.relu().log().mean()

def root_loss(output):
    return (output * 0).sqrt().mean()

def plain_loss(output):
    return output.float().square().mean()
"""


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def two_layers():
    model = nn.Sequential()
    model.table, model.head = nn.Embedding(6, 4), nn.Linear(4, 4)
    return model


def tokens():
    return [torch.tensor([1, 2])] * 3


def is_finite(model):
    return all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_fault_names_the_parameter_and_the_step(watching, options):
    model = two_layers()
    optimizer = torch.optim.Adam(model.parameters(), eps=0.0, **options)
    with watching() as watch:
        model(torch.tensor([1, 2])).sum().backward()
        optimizer.step()
    [fault] = watch.faults
    assert fault.location.source.strip() == "optimizer.step()"
    assert (fault.details["parameter"], fault.details["step"]) == ("table.weight", "1 (Adam)")


def test_adam_in_half_is_explained_and_stops_a_librarys_loop(watching, sensor, library):
    module = library(TRAINER)
    trainer = module.Trainer(two_layers().half(), module.plain_loss, tokens)
    with pytest.raises(fptrap.FloatingPointFault) as error, watching(on_fault="raise"):
        trainer.train()
    fault = error.value.fault
    assert fault.location.source.strip() == "trainer.train()"
    assert fault.operation == ("Adam.step" if sensor == "marks" else "aten::addcdiv_")
    assert fault.hint.startswith("eps=1e-08 is 0 in float16")
    assert trainer.steps <= 1


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "RMSprop"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_that_spoils_several_parameters_is_found(watching, name, foreach):
    layer = nn.Linear(4, 2).half()
    optimizer = getattr(torch.optim, name)(layer.parameters(), foreach=foreach)
    (layer(torch.ones(4).half()) * 1e-4).sum().backward()
    with watching() as watch:
        optimizer.step()
    assert not any(parameter.isfinite().any() for parameter in layer.parameters())
    fault = watch.faults[0]
    assert (fault.kind, fault.location.source.strip()) == ("divbyzero", "optimizer.step()")


@pytest.mark.parametrize("loss", ["log_loss", "root_loss"])
def test_a_librarys_loop_stops_before_a_weight_is_touched(watching, library, loss):
    module = library(TRAINER)
    trainer = module.Trainer(two_layers(), getattr(module, loss), tokens)
    with pytest.raises(fptrap.FloatingPointFault) as error, watching(on_fault="raise"):
        trainer.train()
    fault = error.value.fault
    assert (fault.kind, fault.location.source.strip()) == ("divbyzero", "trainer.train()")
    assert loss in (fault.library.function if fault.library else fault.details["made by"])
    assert trainer.steps == 0
    assert is_finite(trainer.model)


def test_a_nan_that_came_with_the_data_is_reported_at_the_loss(watching):
    model, batch = nn.Linear(2, 1), torch.tensor([[1.0, math.nan]])
    with watching() as watch:
        model(batch).mean().backward()
    assert [(fault.kind, fault.details["found in"]) for fault in watch.faults] == [
        ("nonfinite", "the loss")
    ]


def test_a_loss_whose_nan_was_ignored_is_not_reported(watching):
    model, zero = nn.Linear(2, 1), torch.zeros(1, 2)
    with watching() as watch:
        batch = zero / zero  # fptrap: ignore
        model(batch).mean().backward()
    assert watch.faults == []


def test_a_bad_gradient_from_nowhere_does_not_reach_the_weights(watching):
    model = nn.Sequential(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    model[0].bias.grad = torch.tensor([math.inf])
    with pytest.raises(fptrap.FloatingPointFault) as error, watching(on_fault="raise"):
        optimizer.step()
    assert (error.value.fault.kind, error.value.fault.details["parameter"]) == (
        "nonfinite",
        "0.bias",
    )
    assert is_finite(model)


@pytest.mark.parametrize("op", ["sqrt", "acos"])
def test_a_backward_fault_late_in_training_has_its_forward_line(watching, op):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with pytest.raises(fptrap.FloatingPointFault) as error, watching(on_fault="raise"):
        for number in range(100):
            edge = {"sqrt": 0.0, "acos": 1.0}[op] if number == 90 else 0.5
            y = getattr(weight - weight.detach() + edge, op)()
            y.sum().backward()
            optimizer.step()
    fault = error.value.fault
    assert (fault.forward.source.strip()[:4], fault.when["step"]) == ("y = ", "91")
    assert (fault.details["node"], fault.kind) == (f"{op.title()}Backward0", "divbyzero")
    assert weight.isfinite().all()


def hidden_by_where(x):
    return torch.where(x > 0, x.sqrt(), 0.0)


def masked_later(x):
    return x.relu().sqrt()


def summed_past_the_maximum(x):
    shared = x.tanh()
    return shared * 3e38 + shared * 2e38


def accumulated_past_the_maximum(x):
    return x * 3e38


def in_a_checkpoint(x):
    return torch.utils.checkpoint.checkpoint(torch.sqrt, x, use_reentrant=True)


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / 0


def in_a_backward_of_its_own(x):
    return Steep.apply(x)


def saturating(x):
    return torch.nn.functional.softplus(x + 1000)


@pytest.mark.needs_traps
@pytest.mark.parametrize(
    ("last", "is_fault"),
    [
        (hidden_by_where, True),
        (masked_later, False),
        (summed_past_the_maximum, True),
        (accumulated_past_the_maximum, True),
        (in_a_checkpoint, True),
        (in_a_backward_of_its_own, True),
        (saturating, False),
    ],
)
def test_a_pass_late_in_a_loop_is_judged_like_the_first(last, is_fault):
    def findings(steps):
        weight = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1e-45)
        with fptrap.enabled(on_fault="record") as watch:
            for function in [torch.cos] * steps + [last]:
                weight.grad = torch.full((2,), 1e38 if function is last else 0.0)
                function(weight).sum().backward()
                optimizer.step()
        return [(x.kind, x.details.get("node"), x.hint, x.expression) for x in watch.faults]

    # One pass in 65 takes the long way again.
    assert findings(20) == findings(67) == findings(0)
    assert bool(findings(20)) == is_fault


SCALED_LOOP = """
import torch

def train(model, loss, scaler, steps, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, **options)
    x = torch.randn(32, 8)
    for _ in range(steps):
        optimizer.zero_grad()
        for micro_batch in x.chunk(2):
            with torch.autocast("cpu", torch.float16):
                value = loss(model(micro_batch))
            scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.fixture(params=["user", "library"])
def train(request, library):
    if request.param == "library":
        return library(SCALED_LOOP).train
    names = {"__name__": "__main__"}
    exec(SCALED_LOOP, names)
    return names["train"]


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_steps_that_the_scaler_skips_are_only_summed_up(watching, train, options):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    with watching() as watch:
        train(mlp(), lambda output: output.float().square().mean(), scaler, 10, **options)
    skipped = 22 - int(math.log2(scaler.get_scale()))
    assert 1 < skipped < 10
    assert watch.faults == []
    assert watch.notes == [f"GradScaler skipped {skipped} steps whose scaled gradients overflowed."]


def test_an_overflow_is_a_fault_once_the_scale_is_below_one(watching, train):
    def steep(output):
        return output.float().sum() * 1e9

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    with watching() as watch:
        train(mlp(), steep, scaler, 3)
        assert watch.faults == []
        train(mlp(), steep, scaler, 1)
    assert watch.faults[0].kind == "overflow"
    assert "below 1" in watch.faults[0].details["scale"]


def test_the_scaler_does_not_hide_a_division_by_zero(watching, train):
    with watching() as watch:
        train(mlp(), lambda out: (out.float() * 0).sqrt().mean(), torch.amp.GradScaler("cpu"), 1)
    assert watch.faults[0].details["node"] == "SqrtBackward0"


def test_an_overflow_that_bypasses_the_scaler_is_a_fault(watching):
    model, scaler = mlp().half(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(fptrap.FloatingPointFault) as error, watching(on_fault="raise"):
        scaler.scale(model(torch.randn(4, 8).half()).float().mean()).backward()
        optimizer.step()
    assert error.value.fault.kind == "overflow"
    assert is_finite(model)


def test_training_gives_the_same_weights(watching):
    def weights():
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        optimizer = torch.optim.AdamW(model.parameters())
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(2, 5, 8), mask).square().mean().backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    expected = weights()
    with watching() as watch:
        assert torch.equal(weights(), expected)
    assert (watch.faults, watch.unwatched) == ([], [])


def test_a_device_that_is_not_watched_is_named(on_host):
    model = nn.Linear(2, 2, device="meta")
    with on_host() as watch:
        model(torch.ones(2, device="meta")).sum().backward()
    assert watch.unwatched == ["tensors on meta"]


def test_a_step_on_bad_gradients_adds_no_site(watching):
    model, zeros = nn.Linear(4, 3), torch.zeros(2, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with watching() as watch:
        x = zeros / 0
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
    assert [fault.location.source.strip() for fault in watch.faults] == ["x = zeros / 0"]


def test_an_action_mask_is_no_fault(watching):
    allowed, scores = torch.tensor([1.0, 0.0, 1.0]), torch.zeros(3)
    with watching() as watch:
        choice = torch.distributions.Categorical(logits=scores + allowed.log()).sample()
    assert choice != 1 and watch.faults == [] and watch.contained
