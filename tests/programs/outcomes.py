"""Cases for what becomes of a value that was born. See cases.py."""

import io
import json
import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
from scipy import integrate, optimize, signal, special, stats
from sklearn import impute, linear_model, pipeline

TOP = np.array([3.0, 0.0, 5.0, 1.0])
BOTTOM = np.array([10.0, 0.0, 20.0, 4.0])
GAPPY = np.array([np.nan, 0.0, 5.0, 1.0])
SHOPS = pd.DataFrame({"sold": [3.0, np.nan, 0.0, 5.0], "days": [1.0, 2.0, 0.0, 4.0]})


def overwritten_where_not_finite():
    rate = TOP / BOTTOM  # REPAIRED
    rate[~np.isfinite(rate)] = 0
    print(rate)


def overwritten_where_the_divisor_is_zero():
    rate = 1 / BOTTOM  # REPAIRED
    rate[BOTTOM == 0] = 0
    return rate.sum()


def overwritten_beside_an_old_gap():
    rate = GAPPY / BOTTOM  # REPAIRED
    rate[BOTTOM == 0] = 0
    print(rate)


def overwritten_through_a_view():
    rate = np.stack([TOP, TOP]) / BOTTOM  # REPAIRED
    for row in rate:
        row[1] = 0
    print(rate)


def overwritten_by_a_comparison():
    rate = 1 / BOTTOM  # REPAIRED
    rate[rate > 100] = 100
    print(rate)


def selected_on_a_later_line():
    rate = TOP / BOTTOM  # REPAIRED
    scaled = rate * 100
    print(np.where(BOTTOM != 0, scaled, 0))


def selected_beside_an_old_gap():
    print(np.where(BOTTOM != 0, GAPPY / BOTTOM, 0))


def replaced_in_place_by_a_function():
    rate = TOP / BOTTOM  # REPAIRED
    np.nan_to_num(rate, copy=False)
    print(rate)


def repaired_by_the_caller():
    def rate():
        return TOP / BOTTOM  # REPAIRED

    print(np.nanmean(rate()))


def repaired_by_a_helper():
    def clean(values):
        values[np.isnan(values)] = 0
        return values

    print(clean(TOP / BOTTOM))  # REPAIRED


def masked_out():
    rate = TOP / BOTTOM  # REPAIRED
    valid = np.isfinite(rate)
    print(rate[valid].mean())


def scalar_that_is_tested():
    share = TOP[1] / BOTTOM[1]  # REPAIRED
    if math.isnan(share):
        share = 0.0
    print(share)


def array_that_is_tested():
    correlation = np.corrcoef(np.ones(4), TOP)  # REPAIRED
    return np.eye(2) if np.isnan(correlation).any() else correlation


def scalars_that_are_filtered():
    shares = [top / bottom for top, bottom in zip(np.tile(TOP, 60), np.tile(BOTTOM, 60), strict=True)]  # REPAIRED
    print(np.nanmean(shares))


def column_that_is_filled():
    table = SHOPS.copy()
    table["rate"] = table["sold"] / table["days"]  # REPAIRED
    table["rate"] = table["rate"].fillna(0)
    print(table)


def column_that_is_overwritten_by_label():
    table = SHOPS.copy()
    table["rate"] = table["sold"] / table["days"]  # REPAIRED
    table.loc[table["days"] == 0, "rate"] = 0
    print(table)


def rows_that_are_dropped():
    table = SHOPS.assign(rate=SHOPS["sold"] / SHOPS["days"])  # REPAIRED
    print(table.dropna(subset=["rate"]).groupby("days")["rate"].mean())


def rows_that_are_filtered():
    table = SHOPS.dropna().copy()
    table["rate"] = table["sold"] / table["days"]  # REPAIRED
    print(table[table["days"] > 0])


def callback_whose_result_is_filled():
    def rate(row):
        return row["sold"] / row["days"]  # REPAIRED

    print(SHOPS.apply(rate, axis=1).fillna(0))


def infinities_with_their_proper_limits():
    sigmoid = 1 / (1 + np.exp(TOP * 1000))  # REPAIRED
    prior = np.log(TOP)  # REPAIRED
    bounded = np.clip(1 / BOTTOM, 0, 5)  # REPAIRED
    print(sigmoid, special.logsumexp(prior + 1), np.exp(prior), bounded)


def entropy_terms_that_are_skipped():
    logarithms = np.log(TOP)  # REPAIRED
    print(np.nansum(TOP * logarithms))  # REPAIRED


def repaired_in_every_round_of_a_hot_loop():
    total = 0.0
    for _ in range(3000):
        rate = TOP / BOTTOM  # REPAIRED
        rate[BOTTOM == 0] = 0
        total += rate.sum()
    print(total)


def repaired_only_late_in_a_hot_loop():
    total = 0.0
    for count in range(3000):
        rate = TOP / (BOTTOM + (count != 2500))  # REPAIRED
        total += np.nan_to_num(rate).sum()
    print(total)


def repair_that_is_skipped_once_in_a_hot_loop():
    total = 0.0
    for count in range(3000):
        rate = TOP / BOTTOM  # FAULT invalid
        if count != 2000:
            rate[BOTTOM == 0] = 0
        total += rate.sum()
    print(total)


def passed_on_and_then_repaired_in_a_hot_loop():
    total = 0.0
    for _ in range(300):
        rate = TOP / BOTTOM  # REPAIRED
        total += np.nansum(np.minimum(2 * rate + 1, 9))
    print(total)


def made_once_and_given_its_limit_in_a_hot_loop():
    moves = np.log(np.array([[0.9, 0.1], [0.0, 1.0]]))  # REPAIRED
    for extra in range(3):
        best = np.zeros(2)
        for _ in range(300):
            best = np.max(best[:, None] + moves + extra, axis=0)
    print(best)


def repair_that_is_skipped_once_in_a_hot_function():
    def share(counts, mend):
        shares = 2 * (counts / counts)  # FAULT invalid  # OUTCOME escaped
        return np.nan_to_num(shares) if mend else shares

    total = 0.0
    for count in range(300):
        total += share(np.arange(3.0), count != 200).sum()
    print(total)


def other_operator_on_a_line_that_is_always_repaired():
    def divergence(p, q):
        terms = p * np.log(p / q)  # FAULT divbyzero  # SAYS 0.5 / 0.0
        return np.nansum(terms)

    p = np.array([0.5, 0.5, 0.0])
    print(sum([divergence(p, np.array([count != 200, 1.0, 1.0])) for count in range(300)]))


def repeats_of_a_fault_are_no_entries_of_the_caller():
    def scaled(values, scales):
        return values / scales["a"]  # FAULT invalid  # SAYS 0.0 / 0.0  # ALONE

    for _ in range(100):
        print(scaled(np.zeros(2), {"a": 0.0}))


def part_that_is_repaired_and_nothing_else_kept():
    agreement = np.corrcoef(np.ones(4), TOP)[0, 1]  # REPAIRED
    print(np.nan_to_num(agreement))


def one_of_two_results_is_tested_for():
    def fit(values):
        slope = values / values  # REPAIRED
        return slope[1], 1 - slope[1]

    slope, rest = fit(TOP)
    print("no fit" if np.isnan(slope) else rest)


def part_that_is_tested_for_and_the_whole_printed():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped
    if np.isnan(rate[1]):
        print(rate)


def repaired_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        rate = pool.submit(lambda: TOP / BOTTOM).result()  # REPAIRED
    print(np.nan_to_num(rate))


def optimiser_rejects_a_trial():
    def cost(x):
        return x[0] - 0.01 * np.log(x[0])  # REPAIRED

    return optimize.minimize(cost, [1.0], method="Nelder-Mead").x.round(2)


def printed():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped  # SAYS printed at
    print(rate.mean())


def formatted():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped
    return f"{rate.sum():.1f}"


def logged():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped  # SAYS logged at
    logging.getLogger("shop").info("rate %s", rate.max())


def saved():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped  # SAYS saved at
    json.dump({"rates": rate.tolist()}, io.StringIO())


def printed_by_another_thread():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped
    thread = threading.Thread(target=lambda: print(rate))
    thread.start()
    thread.join()


def reaches_an_exception():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped  # SAYS ValueError
    return int(rate.sum())


def loses_a_comparison():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME absorbed
    print((rate > 0.1).sum())


def is_cast_to_an_integer():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME absorbed
    print(rate.astype(int))


def goes_through_argmax():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME absorbed
    print(np.argmax(rate))


def turns_a_quotient_into_zero():
    length = np.sqrt((TOP * 1e200) ** 2).sum()  # FAULT overflow  # OUTCOME absorbed
    print(TOP / length)


def is_skipped_by_pandas():
    rate = SHOPS["sold"] / SHOPS["days"]  # FAULT invalid  # OUTCOME absorbed
    print(rate.mean())


def is_never_used():
    TOP / BOTTOM  # FAULT invalid  # OUTCOME None


def is_only_counted():
    rate = TOP / BOTTOM  # FAULT invalid
    print(np.isnan(rate).sum())


def repair_misses_an_element():
    rate = np.zeros(4) / np.array([0.0, 0.0, 1.0, 1.0])  # FAULT invalid  # OUTCOME escaped
    rate[0] = 0
    print(rate)


def repair_comes_after_a_use():
    rate = TOP / BOTTOM  # FAULT invalid
    typical = rate.mean()
    rate[np.isnan(rate)] = 0
    return typical


def repair_is_thrown_away():
    rate = SHOPS["sold"] / SHOPS["days"]  # FAULT invalid
    rate.fillna(0)
    return rate


def repair_is_made_on_a_copy():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped
    copy = rate.copy()
    copy[np.isnan(copy)] = 0
    print(copy, rate)


def repair_is_of_another_column():
    table = SHOPS.assign(rate=SHOPS["sold"] / SHOPS["days"])  # FAULT invalid  # OUTCOME escaped
    print(table.fillna({"sold": 0}))


def repeat_ends_worse():
    for count in range(3):
        rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped
        print(rate if count == 2 else np.nan_to_num(rate))


def nan_from_an_inf_names_it():
    weights = np.exp(TOP * 1000)  # FAULT overflow  # OUTCOME escaped
    print(weights / weights.sum())  # FAULT invalid  # SAYS already inf


def one_call_is_one_site():
    return special.comb(1500.0, np.arange(697.0))  # FAULT overflow


def new_row_beside_an_old_gap():
    readings = np.array([[1.0, np.nan, 3.0], [5.0, 5.0, 5.0]])
    return stats.zscore(readings, axis=1, nan_policy="omit")  # FAULT invalid  # SAYS row 1 of readings is constant (5.0)


def old_gaps_that_spread_are_no_birth():
    rows = np.array([[np.nan, np.nan], [1.0, 2.0]])
    return np.nanmean(rows, axis=1), stats.zscore(rows, axis=0), np.corrcoef(GAPPY, TOP)


def because_follows_an_argument_into_the_caller():
    def standardise(values, spread):
        return (values - values.mean()) / spread  # FAULT invalid  # SAYS spread is 0.0  # SAYS deviation = readings.std()  # SAYS readings is constant (2.0)

    readings = np.full(5, 2.0)
    deviation = readings.std()
    return standardise(readings, deviation)


def because_of_an_empty_selection():
    chosen = TOP[TOP > 9]
    return chosen.mean()  # FAULT invalid  # SAYS chosen is empty


def because_of_whole_numbers():
    counts = np.array([2, 0])
    return np.array([1, 1]) / counts  # FAULT divbyzero  # SAYS counts[1] is 0


def when_names_loops_and_arguments():
    def drain(level, rate):
        return np.sqrt(level - rate)  # FAULT invalid  # SAYS name = 'b'  # SAYS step = 3  # SAYS rate = 0.75

    for name in "ab":
        step = 0
        while step < 3:
            step += 1
            drain(np.array([1.0 if name == "a" else 0.6]), 0.25 * step)


def operator_in_a_long_sum():
    return (
        math.inf * TOP[:1]
        - math.inf * BOTTOM[:1]  # FAULT invalid
    )  # fmt: skip


def resize_sees_no_weak_reference():
    rate = TOP / BOTTOM  # FAULT invalid
    rate.resize(6)
    return rate


def lost_in_a_hot_loop_and_printed_by_the_caller():
    def series():
        total = 0.0
        for k in range(1, 2000):
            total += np.log(k) / (k ^ 2)  # FAULT divbyzero  # OUTCOME escaped
        return total

    print(3 * series() - 1)


def because_of_an_underflow():
    weights = np.exp(-900 - TOP)
    return weights / (weights * BOTTOM).sum()  # FAULT invalid  # SAYS underflowed to 0  # SAYS weights = np.exp


def chained_calls_beside_one_in_place():
    returns = np.log(SHOPS["days"]).diff()  # REPAIRED
    returns.replace([np.inf, -np.inf], 0, inplace=True)
    print(returns.dropna())


def because_of_an_attribute_that_another_method_set():
    class Scaler:
        def __init__(self):
            self.span = None

        def never_run(self):
            self.span = TOP

        def fit(self, values):
            self.span = np.ptp(values, axis=0)
            return self

        def apply(self, values):
            return values / self.span  # FAULT divbyzero  # SAYS self.span = np.ptp

    return Scaler().fit(np.ones((2, 2))).apply(np.ones(2))


def handed_to_a_library_by_a_pool():
    def daily(shops):
        return shops.sold / shops.days  # FAULT invalid  # OUTCOME escaped  # ALONE

    with ThreadPoolExecutor(2) as pool:
        print(pd.concat(pool.map(daily, [SHOPS[:1], SHOPS[2:]])))


def handed_to_a_library_by_a_generator():
    parts = [1 / SHOPS.days[at : at + 2] for at in (0, 2)]  # FAULT divbyzero  # OUTCOME escaped  # ALONE
    print(pd.concat(each for each in parts))


def handed_to_a_library_as_the_values_of_a_dict():
    parts = {"all": 1 / SHOPS.days}  # FAULT divbyzero  # OUTCOME escaped  # ALONE
    print(pd.concat(parts.values()))


def repaired_on_its_way_through_a_generator():
    parts = [SHOPS.days / SHOPS.days, SHOPS.days[:2]]  # REPAIRED
    print(pd.concat((each.fillna(0) for each in parts), axis=1))  # ENTRY


def skipping_the_gaps_leaves_an_inf_its_origin():
    column = pd.Series([np.nan, 1.0])  # ENTRY  # ALONE
    column = column / pd.Series([1.0, 0.0])  # FAULT divbyzero  # OUTCOME escaped
    print(column.mean())


def taken_row_by_row():
    table = SHOPS.dropna().assign(rate=lambda shops: shops.sold / shops.days)  # FAULT invalid  # OUTCOME escaped  # ALONE
    for _, row in table.iterrows():
        print(f"{row.rate:.2f}")


def read_by_a_callback_from_its_closure():
    total = (TOP / BOTTOM).sum()  # FAULT invalid  # OUTCOME escaped  # ALONE
    print(integrate.quad(lambda x: x * total, 0, 1)[0])


def compared_by_a_vectorized_closure():
    shares = BOTTOM / BOTTOM  # FAULT invalid  # OUTCOME escaped
    print(np.vectorize(lambda at: 1.0 if shares[at] > 1 else shares[at])([1, 0]))


def made_by_a_pool_and_repaired():
    with ThreadPoolExecutor(1) as pool:
        shares = pool.submit(np.divide, BOTTOM, BOTTOM).result()
    shares[BOTTOM == 0] = 0
    print(shares)


def other_kind_among_repeats_that_run_muted():
    for number in range(200):
        values = np.array([0.0, -1.0 if number == 150 else 1.0])
        logs = np.log(values)  # FAULT invalid  # SAYS log(-1.0)
        logs[values == 0] = 0
        if number == 150:
            print(logs)


def selector_that_fails_once_among_repeats():
    for number in range(200):
        shares = np.where((BOTTOM != 0) | (number == 150), 1 / BOTTOM, 0)  # FAULT divbyzero
        if number == 150:
            print(shares)


def sliced_off():
    spectrum = np.log(np.fft.rfftfreq(8))  # REPAIRED
    print(spectrum[1:])


def a_look_at_the_head_is_no_repair():
    rate = 1 / np.arange(9.0)[::-1]  # FAULT divbyzero  # OUTCOME None
    print(rate[:3])


def imputed_by_a_pipeline():
    rate = (TOP / BOTTOM)[:, None]  # REPAIRED
    model = pipeline.make_pipeline(impute.SimpleImputer(), linear_model.Ridge())
    print(model.fit(rate, TOP).coef_)


def because_of_an_unstable_filter():
    b, a = signal.butter(8, [0.96, 0.99], "bandpass")
    print(signal.lfilter(b, a, np.sin(np.arange(100_000.0))))  # FAULT overflow  # SAYS unstable  # SAYS sos


def tested_for_in_a_function_that_is_applied():
    rate = SHOPS["days"] / SHOPS["days"]  # REPAIRED
    print(rate.apply(lambda each: 0 if pd.isna(each) else each))


def compared_in_a_function_that_is_applied():
    rate = SHOPS["days"] / SHOPS["days"]  # FAULT invalid
    print(rate.apply(lambda each: 0 if each > 1 else 1))


def left_out_by_an_option():
    rate = TOP / BOTTOM  # REPAIRED
    print(rate.sum(where=BOTTOM != 0), stats.tmean(rate, nan_policy="omit"))


def option_that_leaves_out_the_wrong_element():
    rate = TOP / BOTTOM  # FAULT invalid  # OUTCOME escaped
    print(rate.sum(where=TOP != 1))
