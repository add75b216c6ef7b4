"""The standard library, and libraries of which no more than some names have to be known."""

from __future__ import annotations

from fptrap.cpython.expressions import stored_attributes
from fptrap.model import traits
from fptrap.runtime.sensing import Adapter, Operation, by_trait, definition, unwatched
from fptrap.values import foreign

_MATHS = by_trait(
    {
        traits.TESTS_NAN: "isnan",
        traits.TESTS_INF: "isinf",
        traits.TESTS: "isfinite",
        traits.LIMITS: "exp expm1 exp2 tanh atan erf erfc",
        traits.ABSORBS: "isclose",
    }
)
_HANDS_OUT = by_trait(
    {traits.HANDS_OUT: "get get_nowait recv result pop popleft popitem heappop map starmap"}
)

#: By top-level package.
_NAMED = {
    "builtins": by_trait(
        {
            traits.SHOWS: "print repr str format",
            traits.IGNORES_VALUES: """len isinstance issubclass type id hasattr callable range
                enumerate zip iter reversed super append extend items keys values slice""",
            traits.LIMITS | traits.ABSORBS: "min max",
            traits.ABSORBS: "int bool any all round",
            traits.HANDS_OUT: """next anext send getattr globals locals vars eval get pop popitem
                setdefault""",
        }
    ),
    "sys": by_trait({traits.COUNTS_REFERENCES: "getrefcount"}),
    "gc": by_trait({traits.COUNTS_REFERENCES: "get_referrers"}),
    "_weakref": by_trait({traits.COUNTS_WEAK_REFERENCES: "getweakrefcount getweakrefs"}),
    "math": _MATHS,
    "cmath": _MATHS,
    "pprint": by_trait({traits.SHOWS: "pprint pp"}),
    "logging": by_trait({traits.LOGS: "debug info warning error exception critical log"}),
    "json": by_trait({traits.SAVES: "dump dumps", traits.SLOW: "load loads"}),
    "_pickle": by_trait({traits.SAVES: "dump", traits.SLOW: "load loads"}),
    "_csv": by_trait({traits.SAVES: "writerow writerows"}),
    "csv": by_trait({traits.SAVES: "writerow writerows"}),
    "unittest": by_trait(
        {traits.ABSORBS: "assertEqual assertAlmostEqual assertLess assertGreater"}
    ),
    **dict.fromkeys(
        ("queue", "_queue", "collections", "_heapq", "concurrent", "multiprocessing", "_asyncio"),
        _HANDS_OUT,
    ),
    "IPython": by_trait({traits.SHOWS: "display"}),
    "rich": by_trait({traits.SHOWS: "print log"}),
    "loguru": by_trait({traits.LOGS: "debug info success warning error critical log"}),
    "tqdm": by_trait({traits.SHOWS: "set_postfix"}),
    "wandb": by_trait({traits.LOGS: "log"}),
    "mlflow": by_trait({traits.LOGS: "log_metric log_metrics"}),
    "joblib": by_trait({traits.SAVES: "dump"}),
    "h5py": by_trait({traits.SAVES: "create_dataset"}),
    "sklearn": by_trait({traits.REPAIRS: "fit_transform transform"}),
    "pyro": by_trait({traits.REJECTS: "run"}),
    "numpyro": by_trait({traits.REJECTS: "run"}),
    "pymc": by_trait({traits.REJECTS: "sample"}),
    "emcee": by_trait({traits.REJECTS: "run_mcmc"}),
    "dynesty": by_trait({traits.REJECTS: "run_nested"}),
    "lmfit": by_trait({traits.REJECTS: "minimize fit"}),
    "iminuit": by_trait({traits.REJECTS: "migrad minimize"}),
    "optuna": by_trait({traits.REJECTS: "optimize"}),
    "cma": by_trait({traits.REJECTS: "fmin fmin2"}),
}
_PLOTTING = frozenset(("matplotlib", "seaborn", "plotly", "bokeh", "altair"))


class _Common(Adapter):
    def traits(self, callee: object) -> int:
        module, name = definition(callee)
        package = module.partition(".")[0]
        if package in _PLOTTING:
            return traits.PLOTS
        return _NAMED[package].get(name, 0) if package in _NAMED else 0

    def call_traits(self, call: Operation) -> int:
        # A pipeline may also be an argument, as of `cross_val_score`.
        is_sklearn = definition(call.callee)[0].startswith("sklearn.")
        return traits.REPAIRS if is_sklearn and any(map(_imputes, call.inputs)) else 0


def _imputes(value: object, depth: int = 12) -> bool:
    """Whether it is an imputer of scikit-learn, or an estimator that is put together of one."""
    if type(value) is list or type(value) is tuple:
        return any(_imputes(each, depth - 1) for each in value[: 20 * bool(depth)])
    module = definition(type(value))[0]
    if not depth or not module.startswith("sklearn."):
        return False
    parts = map(stored_attributes(value).get, ("steps", "transformers", "estimator"))
    return module.startswith("sklearn.impute") or _imputes(list(parts), depth)


def _note_device_array(kind: type) -> None:
    unwatched(f"the arithmetic of {definition(kind)[0].partition('.')[0]} on a device")


foreign.device_listeners.append(_note_device_array)
adapter = _Common()
