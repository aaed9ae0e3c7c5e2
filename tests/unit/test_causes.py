"""Each fault that a script's check names, on ledgers that are written by hand."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ledgers import CLAIM, judged, ledger, paired, runs

from dpaudit.tracing import design
from dpaudit.tracing.experiments import Experiments
from dpaudit.tracing.ledger import Dependency, Engine, Output, SampledTable

HERE = "train.py:5"
CASES = []


def case(premise, status, cause, **claim):
    def add(spoil):
        CASES.append(pytest.param(spoil, premise, status, cause, claim, id=spoil.__name__))

    return add


def ledgers(found):
    return found.watch, found.reference, found.other_data.other, found.left_out[0].other


def every_step(found, **values):
    for one in ledgers(found):
        for step in one.steps:
            vars(step).update(values)


def other_weights(found, *sources):
    saved = found.other_data.other.outputs["model.pt"]
    saved.digests["fc"] = b"other"
    found.reference.outputs["model.pt"].sources["fc"] = frozenset(sources)


def marked(found, rows=3000):
    for one in ledgers(found):
        one.marked[rows] = np.arange(rows)


def with_engine(found, told=14, **said):
    every_step(found, claim=(0, 1.0, 0.01))
    found.watch.engines = [Engine(history=[(1.0, 0.01, told)], clips=True, **said)]


@case("noise", "fails", "same noise is drawn twice")
def a_generator_is_seeded_again(found):
    found.watch.repeated_noise = HERE, True


@case("noise", "fails", "same noise is added to two sums")
def one_draw_serves_two_sums(found):
    found.watch.outputs["model.pt"].sources["fc"] = frozenset([Dependency("reused", 0, HERE)])


@case("noise", "fails", "same noise to different sums")
def ranks_share_their_noise(found):
    found.watch.shared_noise = True, HERE


@case("noise", "unsettled", "share a part of their noise")
def ranks_share_some_noise(found):
    found.watch.shared_noise = False, HERE


@case("noise", "fails", "scale of the noise")
def the_clip_norm_comes_from_the_batch(found):
    found.other_data.other.steps[3].deviations = [1.2]


@case("noise", "fails", "its real size")
def the_divisor_comes_from_the_batch(found):
    other_weights(found)
    found.other_data.other.steps[3].scale = 0.5


@case("noise", "unsettled", "only 8 of the 10 entries")
def a_lone_record_leaves_entries_without_noise(found):
    found.lone = paired(found)
    vars(found.lone.other.steps[0]).update(size=1, entries=8)


@case("noise", "fails", "a multiplier of 1, and 1.1 is claimed", noise_multiplier=1.1)
def more_noise_is_claimed(found):
    pass


@case("noise", "fails", "all 2 ranks together", noise_multiplier=1.4)
def each_rank_adds_too_small_a_share(found):
    found.watch.processes = 2


@case("sensitivity", "unsettled", "gradient is zero")
def a_zero_norm_is_divided_by(found):
    found.lone = paired(found)
    found.lone.other.steps[2].is_finite = False


@case("sampling", "fails", "larger than accounted", sample_rate=0.005)
def a_lower_rate_is_claimed(found):
    pass


@case("sampling", "fails", "draws the same batch again")
def the_sampler_is_seeded_again(found):
    found.watch.repeated_draw = HERE


@case("sampling", "fails", "2 ranks each sample from the same records")
def every_rank_has_all_the_records(found):
    found.watch.copies = 2, 2


@case("sampling", "unsettled", "have one seed")
def the_ranks_samplers_are_tied(found):
    found.watch.tied_draw = HERE


@case("sampling", "unsettled", "skips empty batches")
def an_empty_batch_gets_no_noise(found):
    found.reference.noise_draws, found.emptied = {HERE: 14}, paired(found)
    for one in (found.other_data.other, found.left_out[0].other):
        one.noise_draws = {HERE: 14}
    found.emptied.other.noise_draws = {HERE: 11}


@case("steps", "fails", "14 noised steps, but 10 are claimed", steps=10)
def fewer_steps_are_claimed(found):
    pass


BY_ITS_ENGINE = dict.fromkeys(CLAIM)


@case("steps", "fails", "its accountant saw 7", **BY_ITS_ENGINE)
def the_accountant_forgets(found):
    with_engine(found, told=7)


@case("steps", "fails", "underestimates", **BY_ITS_ENGINE)
def the_printed_epsilon_is_too_low(found):
    with_engine(found, reported=(0.1, 1e-5, 14))


@case("steps", "fails", "calibrated for fewer", **BY_ITS_ENGINE)
def the_target_is_overspent(found):
    with_engine(found, target=(0.1, 1e-5))


@case("other-updates", "fails", "reach fc in model.pt without noise")
def a_plain_step_on_private_rows(found):
    other_weights(found, Dependency("rows", "data"))


@case("other-updates", "fails", "how many steps")
def early_stopping_on_private_data(found):
    del found.other_data.other.steps[10:]


@case("other-updates", "fails", "Decide on public data")
def the_best_model_on_private_data_is_kept(found):
    other_weights(found)


@case("other-updates", "unsettled", "100 marked rows that are held out")
def the_best_model_on_held_out_rows_is_kept(found):
    marked(found, 3100)
    found.other_data = paired(found, found.other_data.other, change="all")
    other_weights(found)


@case("other-updates", "unsettled", "no fresh Gaussian noise")
def the_noise_is_of_another_law(found):
    other_weights(found, Dependency("draw", 0, HERE))


@case("other-updates", "unsettled", "may be public")
def unmarked_inputs_train_without_noise(found):
    found.watch.outputs["model.pt"].sources["fc"] = frozenset([Dependency("input", "other")])


@case("other-updates", "unsettled", "goes the other way")
def a_branch_that_was_not_taken_matters(found):
    found.flipped = [paired(found, ledger(weights=b"other"), flips=frozenset([HERE]))]


@case("other-updates", "unsettled", "name what is published with --release")
def a_baseline_is_saved_too(found):
    for one in ledgers(found):
        one.outputs["baseline.pt"] = Output({"fc": b"%d" % (one is found.other_data.other)})


@case("other-updates", "unsettled", "end as NaN")
def the_weights_diverge(found):
    found.reference.outputs["model.pt"].is_finite = False


@case("other-updates", "unsettled", "did not move any noised sum")
def the_sums_ignore_the_data(found):
    found.other_data = paired(found)


def one_replaced(found, changed):
    marked(found)
    found.reference.tables["data"].digests = np.arange(3000)
    other = ledger(lambda index: [1.0])
    other.tables["data"].digests = np.arange(3000) + 5000 * (np.arange(3000) < changed)
    other.replaced = other.replaced_rows = 1
    found.replaced = [paired(found, other, change="records")]


@case("preprocessing", "fails", "changes 3,000 of the 3,000 rows")
def the_data_are_standardised(found):
    one_replaced(found, 3000)


@case("preprocessing", "fails", "no copies")
def a_record_is_oversampled(found):
    one_replaced(found, 5)


@case("preprocessing", "unsettled", "whose privacy is not measured")
def a_noised_mean_is_subtracted(found):
    one_replaced(found, 3000)
    found.watch.noised_statistic = HERE


@case("preprocessing", "unsettled", "The shape of fc depends")
def the_classes_are_counted_from_the_data(found):
    found.other_data.other.outputs["model.pt"].shapes["fc"] = (11,)


def with_table(found, digests, **how):
    other = ledger()
    other.tables["data"] = SampledTable(len(digests), digests=np.array(digests))
    return paired(found, other, **how)


def filtered(found, among_copies):
    """Records 0 to 99 stay. The filter keeps all of them when they are alone."""
    one_replaced(found, 1)
    found.few_alone = with_table(found, np.arange(3000) % 100, change="few")
    found.copied = with_table(found, [*among_copies, *[-1] * 2000], change="copies")


@case("preprocessing", "unsettled", "Whether a record is kept")
def outliers_are_trimmed_at_a_quantile(found):
    filtered(found, range(85))


@case("preprocessing", "unsettled", "the row that it gives")
def gaps_are_filled_before_a_filter(found):
    filtered(found, range(100))
    found.few_alone.other.tables["data"].digests[::10] = -5


@case("preprocessing", "unsettled", "copies of one")
def no_copy_lies_between_the_quartiles(found):
    filtered(found, range(100))
    found.few_alone.other.tables["data"].size, found.copied.other.failure = 2900, "It is empty."


@case("preprocessing", "fails", "stay the same give other rows")
def the_columns_are_chosen_by_the_data(found):
    one_replaced(found, 1)
    found.copied = with_table(found, [-1] * 3000, change="copies")
    found.copied.other.kept = 40


@case("preprocessing", "unsettled", "stay the same give other rows")
def a_filter_drops_the_last_record_of_a_category(found):
    one_replaced(found, 1)
    found.copied = with_table(found, [-1] * 2990, change="copies")
    found.copied.other.kept = 40


@case("preprocessing", "unsettled", "a median that fills gaps")
def gaps_are_filled_with_the_median(found):
    one_replaced(found, 1)
    found.copied = with_table(found, [*range(40), *[-1] * 2960], change="copies")
    found.copied.other.kept, found.copied.other.unchanged = 40, 80


@case("preprocessing", "unsettled", "largest number changes most sampled rows")
def ages_are_scaled_by_the_largest(found):
    one_replaced(found, 1)
    found.narrowed = with_table(found, -np.arange(3000), change="ends")


@case("preprocessing", "unsettled", "largest number changes the weights")
def a_maximum_is_kept_in_the_model(found):
    one_replaced(found, 1)
    found.narrowed = paired(found, ledger(weights=b"other"), change="ends")


@case("other-updates", "unsettled", "No two data sets were found")
def no_run_gets_past_a_filter(found):
    found.filtered = paired(found)


@case("other-updates", "unsettled", "before the records are filtered")
def a_statistic_is_taken_before_a_filter(found):
    other = ledger()
    other.outputs["model.pt"].digests["fc"] = b"other"
    found.filtered, found.past_filter = paired(found), paired(found, other, change="block")


@case("other-updates", "unsettled", "highest in model.pt changes with the marked data")
def a_buffer_holds_the_largest_value_that_a_filter_keeps(found):
    other = ledger(weights=b"other")
    other.outputs["model.pt"].digests["highest"] = b"other"
    found.reference.outputs["model.pt"].trained = {"fc"}
    found.filtered, found.past_filter = paired(found, other), paired(found)


@case("other-updates", "unsettled", "Other last digits")
def the_bias_starts_at_that_value(found):
    found.reference.outputs["model.pt"].trained = {"fc"}
    found.nudged = paired(found, ledger(weights=b"other"), change="digits")


@case("preprocessing", "unsettled", "a filter whose limit comes from them")
def records_near_the_maximum_are_dropped(found):
    one_replaced(found, 1)
    found.narrowed = with_table(found, range(2980), change="ends")
    found.narrowed.other.replaced_rows = 8


@case("other-updates", "unsettled", "Other records in rows.csv change model.pt")
def a_statistic_of_an_unmarked_file_is_kept(found):
    found.other_files = [paired(found, ledger(weights=b"other"), data_file=Path("rows.csv"))]


@pytest.mark.parametrize(("spoil", "premise", "status", "cause", "claim"), CASES)
def test_a_fault_has_its_premise_and_its_cause(spoil, premise, status, cause, claim):
    spoil(found := runs())
    evidence = judged(found, claim=CLAIM | claim)
    assert cause in (evidence.powerless or "") and evidence.statuses[premise] == status
    assert bool(evidence.refutation) == (status == "fails")


@pytest.mark.parametrize(("sampled", "stay"), [(3000, 100), (2400, 75)])
def test_a_fixed_filter_passes_even_if_a_split_holds_records_out(sampled, stay):
    filtered(found := runs(), range(stay))
    for one in (found.reference, found.replaced[0].other, found.few_alone.other):
        one.tables["data"].digests = one.tables["data"].digests[:sampled]
    assert judged(found).powerless is None


def test_a_small_split_may_hold_out_some_of_the_few_records():
    filtered(found := runs(), range(2, 100))
    for one in (found.reference, found.replaced[0].other, found.few_alone.other):
        one.tables["data"].digests = np.delete(one.tables["data"].digests, [0, 1, *range(200, 258)])
    assert judged(found).powerless is None


def test_only_what_is_less_private_than_claimed_counts():
    for claim in ({}, {"steps": 20}, {"noise_multiplier": 0.6, "sample_rate": 0.009}):
        assert judged(runs(), claim=CLAIM | claim).powerless is None


@pytest.mark.parametrize(
    ("seeds", "is_saved", "words"),
    [({2 << 50}, False, "fixes its seed"), ({42}, False, "is small"), ({1 << 50}, True, "holds")],
)
def test_a_seed_that_others_can_know_voids_the_claim(seeds, is_saved, words):
    found = runs()
    found.watch.seeds, found.watch.outputs["model.pt"].has_seed = seeds, is_saved
    assert words in judged(found).voiding["fixed-seed"]


@pytest.mark.parametrize(("copies", "voids"), [(1, False), (40, True), (200, True)])
def test_the_gauges_records_are_no_duplicates_and_hide_none(copies, voids):
    found = runs()
    digests = np.concatenate([np.arange(2800 - copies), [-1] * copies, [-2] * 200])
    vars(found.reference.tables["data"]).update(digests=digests, uses=digests, is_distinctive=True)
    found.reference.planted = 200
    assert ("duplicates" in judged(found).voiding) == voids


@pytest.mark.parametrize("comes_again", [False, True])
def test_one_of_many_seeds_is_fixed_only_if_it_comes_a_third_time(comes_again):
    found, again = runs(), ledger(seed=2 if comes_again else 3)
    found.watch.seeds |= found.reference.seeds | {seed << 50 for seed in range(10, 20)}
    launcher = SimpleNamespace(run=lambda specs: [again])
    Experiments(launcher, found.other_data.spec, 1, 1, 1e-5)._forget_chance_seeds(found)
    assert ("fixed-seed" in judged(found).voiding) == comes_again


def test_loaded_weights_and_entries_beside_the_weights_are_findings():
    found = runs()
    found.watch.loaded = ["earlier.pt"]
    for index, one in enumerate((found.reference, found.other_data.other)):
        one.outputs["model.pt"].others["positives"] = bytes([index])
    loaded, entry = judged(found).findings
    assert "loads weights from earlier.pt" in loaded and "positives in model.pt" in entry


def test_no_batch_is_emptied_that_only_the_watched_run_drew():
    """A script that draws empty batches again does so from a second line, and only by chance."""
    watch, reference = ledger(), ledger()
    watch.steps[-3:] = [replace(step, key=("again", i)) for i, step in enumerate(watch.steps[-3:])]
    assert design.emptied(watch, reference, 1e-15) == [("draw", 11), ("draw", 12), ("draw", 13)]
    assert design.emptied(watch, reference, 1e-5) == []
