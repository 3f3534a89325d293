"""Holds a certificate's fields against each other. Each bound's module says what it knows of its own methods."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.bounds import Bound, all_bounds, find_bound
from lightning_unlearn.accounting.claim import Claim, require
from lightning_unlearn.errors import first_few
from lightning_unlearn.records.parameters import check_stated
from lightning_unlearn.records.statement import Statement

_NO_ROWS = "No row was forgotten."


def check_claim(certificate: Statement) -> None:
    """Raise `ValueError` on a contradiction, and `KeyError` on a missing parameter."""
    bound, parameters = find_bound(certificate.parameters.get("bound")), certificate.parameters
    require(certificate.kind == bound.KIND, f"Its kind is {certificate.kind!r}, but its bound is {bound.KIND!r}.")
    _check_epsilon(certificate, bound)
    _check_rows(certificate)

    release = certificate.versions.get("at_deletion", certificate.versions["lightning_unlearn"])
    early = release == "0.1.0" and "checkpoint_layout" not in certificate.versions
    owners = [other for other in all_bounds().values() if certificate.reference.startswith(other.REFERENCES)]
    # Release 0.1.0 let a user's own method take a shipped name. Its reference, in other words than ours, tells it.
    if _bounds_of(certificate.method) and (owners or not early):
        method: str | None = certificate.method
        if problem := _misfit(certificate.method, parameters):
            # It also let a subclass of one shipped method take the name of another, which no field tells from an edit.
            method = next((base for base in bound.METHODS if not _misfit(base, parameters)), None)
            require(early and method is not None and bound in owners, problem)
            warnings.warn(
                f"This certificate names {certificate.method}, but its claim is that of {method}, and is checked as "
                "such. Release 0.1.0 gave a subclass's own name. `lightning-unlearn history` shows whether it was "
                "issued so.",
                stacklevel=3,
            )
        require(bound in owners, f"Its reference is not that of the bound {parameters['bound']!r}.")
    else:
        _check_borrowed(parameters, bound)
        method = _written_by(parameters, bound) if bound in owners else None  # as for a subclass
    if method is not None:
        counts = certificate.num_forgotten, certificate.num_retained
        if certificate.descends_from:  # a later fit may have added rows
            counts = certificate.num_forgotten, parameters["retained_at_deletion"]
        bound.check(Claim(method, parameters, *counts, certificate.previous is None, early, certificate.reference))
        rests = parameters["bound"] == "declared_langevin" or parameters.get("anchor") in ("initial", "supplied")
        require(
            bool(certificate.assumptions) or not rests, "Its bound or anchor rests on assumptions, but it lists none."
        )
        check_stated(certificate, method)


def issued_name(name: str, module: str, parameters: Mapping[str, Any], reference: str) -> str:
    """A method's name on its certificate. A user's class does not get a shipped name for another kind of claim."""
    fits = _bounds_of(name) and not _misfit(name, parameters)
    fits = fits and reference.startswith(find_bound(parameters["bound"]).REFERENCES)
    usurps = _bounds_of(name) and not module.startswith("lightning_unlearn.") and not fits
    return f"{module}.{name}" if usurps else name


def _check_epsilon(certificate: Statement, bound: Bound) -> None:
    stated, delta = certificate.epsilon, certificate.delta
    epsilon = bound.epsilon(certificate.parameters, delta)
    if epsilon is None or stated is None or certificate.kind == "exact":
        consistent = stated == delta == epsilon
    else:  # the slack is for other versions of SciPy
        consistent = math.isclose(stated, epsilon, rel_tol=1e-6, abs_tol=1e-12)
    require(consistent, f"It claims ε = {stated} at δ = {delta}, but its parameters give ε = {epsilon}.")


def _check_rows(certificate: Statement) -> None:
    require(isinstance(certificate.parameters.get("forgets_rows", True), bool), "`forgets_rows` is not true or false.")
    if "descends_from" in certificate.parameters:
        require(
            isinstance(certificate.descends_from, str) and bool(certificate.previous) and certificate.forgets_rows,
            "It is about a later model, but follows no certificate of forgotten rows.",
        )
    if certificate.forgets_rows:
        require(certificate.num_forgotten > 0, "It is about forgotten rows, but counts none.")
        require(certificate.num_retained != 0, "It leaves no row, and so no model.")
        require(_NO_ROWS not in certificate.reference, "It is about forgotten rows, but its reference says none was.")
    else:
        require(
            certificate.previous is not None or not certificate.num_forgotten,
            "It counts forgotten rows, but it forgets none and no certificate came before it.",
        )


def _bounds_of(method: str) -> list[str]:
    return [name for name, bound in all_bounds().items() if method in bound.METHODS]


def _misfit(method: str, parameters: Mapping[str, Any]) -> str:
    """Why the shipped method of that name cannot have issued these parameters, or nothing if it can."""
    name = parameters["bound"]
    if name not in _bounds_of(method):
        return f"{method} rests on the bound {' or '.join(map(repr, _bounds_of(method)))}, never on {name!r}."
    own = set(all_bounds()[name].METHODS[method])
    listed = {key for bound in all_bounds().values() for keys in bound.METHODS.values() for key in keys}
    if foreign := sorted((listed - own) & parameters.keys()):
        return f"The parameters {first_few(foreign)} belong to another method or bound than {method}'s {name!r}."
    if missing := sorted(own - parameters.keys()):
        return f"{method} states {first_few(missing)} among its parameters, but this does not."
    if parameters.get("forgets_rows"):
        return f"{method} forgets no rows."
    return ""


def _check_borrowed(parameters: Mapping[str, Any], bound: Bound) -> None:
    """A user's method names its parameters as it likes, so only a noisy method's whole set is held against it."""
    if bound.KIND == "empirical":  # it may claim less than the method that it builds on
        return
    own = {key for keys in bound.METHODS.values() for key in keys}
    for name, other in all_bounds().items():
        method = _written_by(parameters, other)
        require(
            method is None or own.issuperset(other.METHODS[method]),
            f"Its parameters are those of the bound {name!r}, but it names {parameters['bound']!r}.",
        )


def _written_by(parameters: Mapping[str, Any], bound: Bound) -> str | None:
    """The bound's method with the most parameters, of those that have all of them here."""
    if bound.KIND == "exact":  # a lone `weight_decay` or `anchor` tells no method
        return None
    fitting = [method for method, keys in bound.METHODS.items() if parameters.keys() >= set(keys)]
    return max(fitting, key=lambda method: len(bound.METHODS[method]), default=None)
