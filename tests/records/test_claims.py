"""`verify` against certificates that release 0.1.0 issued, as they are and after edits."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import lightning_unlearn as lu
from lightning_unlearn.accounting.bounds import all_bounds
from lightning_unlearn.accounting.gaussian import mu_for
from lightning_unlearn.records.claims import issued_name

STORED = sorted((Path(__file__).parents[1] / "fixtures" / "certificates-format-1").glob("*.json"))
NAMES = [path.stem for path in STORED]
SHIPPED = {method for bound in all_bounds().values() for method in bound.METHODS}
EXACT = {"kind": "exact", "epsilon": 0.0, "delta": 0.0}
EMPIRICAL = {"kind": "empirical", "epsilon": None, "delta": None}
GONE = object()
pytestmark = pytest.mark.filterwarnings("ignore:This certificate (counts|names)")


def stored(name):
    return lu.Certificate.load(STORED[NAMES.index(name)])


def current(name):
    """The same certificate from a release that has no need of the allowances for 0.1.0."""
    return replace(stored(name), versions={"lightning_unlearn": "0.2.0"})


def edited(certificate, **changes):
    parameters = {name: value for name, value in (certificate.parameters | changes).items() if value is not GONE}
    return replace(certificate, parameters=parameters)


def rejected(certificate, message=None):
    with pytest.raises(lu.UnlearningError, match=message):
        certificate.verify()


def test_whatever_was_issued_verifies_with_its_bytes_and_digest():
    previous = None
    for path in STORED:
        certificate = lu.Certificate.load(path)
        certificate.verify()
        assert certificate.to_json() == path.read_text()
        assert certificate.previous in (None, previous) or path.stem == "ferrari-2"
        previous = certificate.digest
        if not path.stem.startswith(("namesake", "restarted", "misnamed")):
            current(path.stem).verify()
    assert {stored(name).parameters["bound"] for name in NAMES} == all_bounds().keys()


def test_every_shipped_method_is_listed_by_a_bound():
    classes = [value for name in lu.__all__ if isinstance(value := getattr(lu, name), type)]
    methods = {kind.__name__ for kind in classes if issubclass(kind, lu.UnlearningCallback)}
    assert methods - {"UnlearningCallback"} == SHIPPED


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("-1") and name != "misnamed-1"])
def test_a_certificate_cannot_be_given_to_another_method_or_called_exact(name):
    certificate = current(name)
    same = {"Newton", "DescentToDelete"} if name == "tolerance-1" else {certificate.method}
    for method in SHIPPED - same - ({"Langevin"} if name == "subclass-1" else set()):
        rejected(replace(certificate, method=method))
    if certificate.kind != "exact":
        rejected(replace(edited(certificate, bound="exact"), method="Mine", **EXACT))
    if certificate.kind != "exact" and certificate.method in SHIPPED:
        for issued in (certificate, stored(name)):
            bare = replace(issued, parameters={"bound": "exact"}, num_forgotten=1, **EXACT)
            rejected(bare)
            rejected(replace(bare, method="NearestCentroid"), "reference")
        rejected(replace(bare, versions=certificate.versions, reference="Exact."), "rests on the bound")


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("-2") and name != "namesake-2"])
def test_each_marking_parameter_is_needed_and_no_other_bounds_is_allowed(name):
    certificate = current(name)
    if certificate.method in SHIPPED:
        for key in all_bounds()[certificate.parameters["bound"]].METHODS[certificate.method]:
            rejected(edited(certificate, **{key: GONE}))
            for value in [True, [-1], -1, "x"] if key not in ("anchor", "target_reached") else []:
                rejected(edited(certificate, **{key: value}))
        rejected(edited(certificate, budget=1.0, stretches=[]))
    edited(certificate, class_weight="balanced", standardize=True).verify()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((f"convex_langevin-{n}", counts) for n in (1, 3) for counts in [(1, 0), (0, 1), (-1, 0), (0, -1), (1, -1)]),
        *((f"private-{n}", counts) for n in (1, 3) for counts in [(1, 0), (0, 1), (0, -1), (1, -1), (-1, 1)]),
        *(("sampled_langevin-1", counts) for counts in [(1, 0), (0, 1), (1, -1), (-1, 1)]),
        *(("replayed_langevin-1", counts) for counts in [(1, 0), (0, 1)]),
        *((name, counts) for name in ("newton_step-1", "descent_steps-1") for counts in [(1, 0), (-1, 0), (1, -1)]),
        *(("newton_step-2", counts) for counts in [(0, 1), (0, -2)]),
        *(("retrain-1", counts) for counts in [(-2, 0), (0, -46)]),
        ("subclass-1", (1, -1)),
        ("ferrari-1", (1, -1)),
    ],
    ids=str,
)
def test_counts_must_add_up(name, counts):
    certificate = current(name)
    forgotten, retained = certificate.num_forgotten + counts[0], certificate.num_retained + counts[1]
    rejected(replace(certificate, num_forgotten=forgotten, num_retained=retained))


def test_only_a_method_that_adopts_may_not_know_its_rows():
    for name in set(NAMES) - {"misnamed-1"}:
        unknown = replace(current(name), num_retained=None)
        if unknown.method in ("Retrain", "NoisyFinetune", "Ferrari", "Erase"):
            unknown.verify()
        else:
            rejected(unknown)


def test_more_rows_than_0_1_drew_from_are_pointed_out():
    raised = replace(stored("private-1"), num_retained=stored("private-1").num_retained + 1)
    for certificate in (stored("restarted-1"), raised):  # no field tells one from the other
        with pytest.warns(UserWarning, match="its training drew from"):
            certificate.verify()
    rejected(replace(raised, versions=raised.versions | {"checkpoint_layout": "0" * 32}), "are for 48 rows")


def test_a_subclass_that_0_1_gave_another_shipped_name_is_checked_as_its_base():
    certificate = stored("misnamed-1")  # of `class Langevin(PrivateTraining)`
    with pytest.warns(UserWarning, match="names Langevin, but its claim is that of PrivateTraining"):
        certificate.verify()
    rejected(edited(certificate, noise_scale=9.0), "against")
    rejected(replace(edited(certificate, bound="exact"), method="Ridge", **EXACT))
    rejected(current("misnamed-1"), "Langevin states")


def test_a_chain_on_part_of_the_rows_says_how_many_there_are():
    rejected(current("restarted-1"), "for 40 rows")
    edited(current("restarted-1"), lineage_rows=48).verify()
    rejected(replace(stored("restarted-1"), num_retained=30))
    rejected(replace(edited(current("restarted-1"), lineage_rows=31), num_retained=30))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gradient_clipping-1", "surviving_signal"),
        *(("convex_langevin-1", key) for key in ("temperature", "weight_decay")),
        ("declared_langevin-1", "noise_scale"),
        *(("private-1", key) for key in ("noise_scale", "normaliser", "grad_clip")),
        *(("sampled_langevin-1", key) for key in ("noise_scale", "normaliser", "grad_clip", "lr", "temperature")),
    ],
)
def test_a_derived_number_must_follow_from_the_others(name, key):
    certificate = current(name)
    for factor in (0.9999, 1.0001):
        rejected(edited(certificate, **{key: certificate.parameters[key] * factor}), "against")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("convex_langevin-1", {"loss": "logistic"}, "smoothness"),
        ("convex_langevin-1", {"lipschitz": 1.0}, "lipschitz"),
        ("convex_langevin-1", {"strong_convexity": 0.11}, "strong_convexity"),
        ("convex_langevin-1", {"since": [[1, 47]]}, "earlier request"),
        ("convex_langevin-2", {"since": [[1, 45]]}, "without the rows"),
        ("private-1", {"steps": 13}, "above the steps"),
        ("private-1", {"stretches": [[12, 2], [1, 0]]}, "without a forgotten row"),
        ("private-1", {"stretches": [[6, 2], [6, 1]]}, "accounts for"),
        ("private-1", {"sample_rate": 0.1666}, "whole number of rows"),
        ("sampled_langevin-2", {"stretches": [[24, 4]], "steps": 0}, "accounts for"),
        ("sampled_langevin-1", {"train_steps": 13}, "above the steps"),
        ("replayed_langevin-2", {"steps": 11}, "without a forgotten row"),
        ("tolerance-1", {"loss": "hinge"}, "`loss`"),
        ("newton_step-1", {"bound": "tolerance"}, "belong to another"),
        ("newton_step-1", {"max_forget": 1}, "at most 1 of 48"),
        ("ferrari-1", {"target_reached": True}, "does not follow"),
        ("ferrari-1", {"steps": 4}, "max_steps"),
        ("ferrari-2", {"forgets_rows": True}, "says none was"),
        ("own-2", {"forgets_rows": 0}, "true or false"),
        ("retrain-2", {"forgets_rows": False}, "belong to another"),
    ],
    ids=str,
)
def test_recomputing_epsilon_does_not_hide_an_edit(name, changes, message):
    forged = edited(current(name), **changes)
    epsilon = all_bounds()[forged.parameters["bound"]].epsilon(forged.parameters, forged.delta)
    rejected(replace(forged, epsilon=epsilon), message)


def test_a_record_of_a_feature_cannot_pass_for_one_of_rows():
    rejected(replace(edited(current("ferrari-2"), forgets_rows=True), reference="None."), "forgets no rows")


def test_a_users_class_keeps_a_shipped_name_only_for_that_methods_claim():
    assert issued_name("Newton", "mine", {"bound": "exact"}, "") == "mine.Newton"
    newton = stored("tolerance-1")
    assert issued_name("Newton", "mine", newton.parameters, newton.reference) == "Newton"
    assert issued_name("Newton", "mine", newton.parameters, "My own.") == "mine.Newton"
    assert issued_name("Erase", "mine", {"bound": "exact"}, "") == "Erase"
    assert issued_name("Newton", lu.Newton.__module__, {"bound": "exact"}, "") == "Newton"
    replace(current("namesake-1"), method="mine.Newton").verify()


@pytest.mark.parametrize(
    "change",
    [
        *({"created": text} for text in ("", "yesterday", "2026-13-01T00:00:00+00:00", "2026-12-01")),
        *({name: text} for name in ("model_digest", "request_digest", "previous") for text in ("", "g" * 64, "a" * 65)),
        *({"method": text} for text in ("", "Ridge ", "Ridge\u200b")),
        *({name: False} for name in ("epsilon", "delta")),
        {"versions": {}},
        {"format_version": 7},
        {"versions": {"lightning_unlearn": 2}},
        {"num_forgotten": 2.0},
        {"assumptions": "none"},
        {"leftovers": [1]},
        {"parameters": {"bound": "exact", "weight_decay": 0.01, "note": float("nan")}},
    ],
    ids=ascii,
)
def test_malformed_fields_are_rejected(change):
    rejected(replace(stored("ridge-1"), **change))


def test_a_repeated_key_is_rejected():
    text = stored("ridge-1").to_json()
    for key in ('"kind"', '"weight_decay"'):
        with pytest.raises(lu.UnlearningError, match="more than once"):
            lu.Certificate.from_json(text.replace(key, f"{key}: 1, {key}"))


@pytest.mark.parametrize("name", ["gradient_clipping-1", "convex_langevin-2", "descent_steps-1", "private-1"])
def test_no_value_in_any_place_gives_a_traceback(name):
    whole = json.loads(stored(name).to_json())
    odd = [None, True, -1, 0, 10**400, 1e308, 5e-324, float("nan"), "\ud800", [], [[]], [[10**30, 10**30]], {}]
    edits = [{key: value} for key in whole for value in odd]
    edits += [{"parameters": whole["parameters"] | {key: value}} for key in whole["parameters"] for value in odd]
    passed = set()
    for edit in edits:
        try:
            certificate = lu.Certificate.from_json(json.dumps(whole | edit))
            str(certificate).encode()
            certificate.verify()
        except lu.UnlearningError:
            continue
        passed |= {key for key, value in edit.items() if value != whole[key]}
    free_text = {"request_id", "reference", "assumptions", "leftovers"}
    assert passed <= free_text | {"previous", "parameters", "num_forgotten", "num_retained"}


def test_the_kind_must_be_the_bounds_own():
    rejected(replace(stored("certified_removal-1"), kind="certified"), "its bound is 'conditional'")


def test_a_subclass_is_held_to_its_bases_arithmetic_and_another_method_is_not():
    for name in ("sampled_langevin-2", "private-2"):
        subclass = replace(current(name), method="Mine")
        subclass.verify()
        rejected(edited(subclass, noise_scale=9.0), "against")
        replace(edited(subclass, noise_scale=9.0), reference="My own.").verify()
    replace(edited(current("private-1"), bound="empirical"), method="Mine", **EMPIRICAL).verify()


def test_settings_at_their_edges_are_no_contradiction():
    private, noisy = current("private-1"), current("gradient_clipping-1")
    edited(private, grad_clip=3.0, noise_scale=3 * private.parameters["noise_scale"]).verify()
    edited(noisy, surviving_signal=mu_for(1.0, 1e-5) / 2).verify()  # a model of one weight
    idle = dict.fromkeys(("sensitivity_before", "sensitivity_after", "target", "steps", "lr"), 0)
    edited(current("ferrari-1"), **idle, target_reached=True).verify()
    edited(current("bayes-1"), var_smoothing=0.0).verify()
    edited(current("ridge-1"), weight_decay="auto").verify()
    replace(current("ridge-1"), num_retained=1).verify()


def test_an_unknown_bound_is_named_and_nan_is_not_read():
    rejected(edited(stored("ridge-1"), bound="newer"), "knows no bound named 'newer'")
    with pytest.raises(lu.UnlearningError, match="not a whole certificate"):
        lu.Certificate.from_json(stored("ridge-1").to_json().replace("0.01", "NaN"))


def test_the_reference_and_the_assumptions_must_be_those_of_the_method_and_its_anchor():
    noisy = current("gradient_clipping-1")
    rejected(replace(noisy, reference="Retraining from scratch, bit for bit."), "reference")
    rejected(replace(current("ridge-1"), reference="A fresh SISA fit on the retained rows."), "reference")
    rejected(edited(noisy, anchor="zero"), "reference")
    rejected(edited(noisy, anchor="the old model"), "no anchor")
    declared = next(name for name in NAMES if stored(name).parameters["bound"] == "declared_langevin")
    rejected(replace(current(declared), assumptions=()), "lists none")


@pytest.mark.parametrize("name", ["sisa-1", "ferrari-1", "gradient_clipping-1", "private-1", "declared_langevin-1"])
def test_no_parameter_may_be_malformed(name):
    for key in stored(name).parameters:
        for value in ([-1], {"a": 1}):
            rejected(edited(stored(name), **{key: value}))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(("ridge-1", {"class_weight": value}) for value in ({"0": -1}, {"0": 0}, {"a": 1}, {"0": True}, "even", 2)),
        *(("ridge-1", {key: 1}) for key in ("standardize", "class_scatter", "weight_decay_rule")),
        *(("sisa-1", {key: 0}) for key in ("threads", "batch_size", "likelihood", "gradient_clip_algorithm")),
        *(("sisa-1", {"bit_identical": value}) for value in ("no", 1, False)),
        ("sisa-1", {"max_epochs": -2}),
        ("ferrari-1", {"accuracy_after": 1.5}),
    ],
    ids=str,
)
def test_a_setting_must_be_one_that_the_method_takes(name, changes):
    rejected(edited(stored(name), **changes), next(iter(changes)))


def test_what_a_method_always_lists_cannot_be_struck_out():
    for name in ("newton_step-1", "descent_steps-1"):
        rejected(replace(stored(name), leftovers=stored(name).leftovers[1:]), "names no such file")
    for name in ("ridge-1", "sisa-1", "private-1", "tolerance-1"):
        rejected(replace(stored(name), assumptions=()), "lists none")
    sisa = stored("sisa-1")
    rejected(replace(sisa, assumptions=(*sisa.assumptions, "A fresh fit does not match bit for bit.")), "contradicts")
    rejected(replace(sisa, previous=sisa.request_digest), "must all differ")
