"""A report's findings in plain words and tables, for the terminal and the page alike."""

import math

from lightning_unlearn.audit.findings import FALSE_ALARMS, Findings, Game, Score

GAMES = {"one_run": "One run", "matching": "Matching", "many_runs": "Many runs"}
ATTACKS = {"loss": "loss threshold", "likelihood_ratio": "likelihood ratio"}


def verdict(report: Findings) -> str:
    """What the verdict means, and what to do about it."""
    found = f"With {100 * (1 - report.alpha):g}% confidence, ε is at least {report.lower_bound:.3g}."
    claim = "exact unlearning (ε = 0)" if report.epsilon == 0 else f"ε = {report.epsilon or 0:.3g}"
    control = "a control model that forgot nothing"
    if all(game.plain_control for game in report.games.values() if game.has_power):
        control += " and was trained without the method (with it, they see nothing even before the request)"
    if report.verdict == "inconclusive" and report.noise and report.noise.in_doubt:
        doubt = "shows no secret noise" if report.noise.finding == "missing" else "could not be tested for noise"
        return f"The attacks did not refute the claim of {claim}, but the method {doubt}. So the claim does not pass."
    fault = "The released weights hold less secret noise than their certificate states."
    if refuting := [key for key, game in report.games.items() if game.refutes]:
        whom = "To whoever knows the seeds, the" if refuting == ["matching"] else "The"
        fault = (
            f"{whom} released model gives away rows that it was told to forget, beyond what the claim of {claim} "
            f"allows. {found}"
        )
    return {
        "refuted": (
            f"{fault} Do not rely on this method's claim. A correct method gets this verdict in at most "
            f"{100 * report.alpha:g}% of audits, so repeat the audit with a new seed if in doubt."
        ),
        "not refuted": (
            f"The attacks found nothing against the claim of {claim}, and they did catch {control}. "
            "That is evidence, not proof: an audit can refute a claim, but never confirm one."
        ),
        "inconclusive": (
            f"The attacks found nothing against the claim of {claim}, but they also missed a control model that forgot "
            "nothing. So this audit says nothing about the method. Use more canaries, or train for long enough that "
            "the model learns them. `alpha` must also be well above δ."
        ),
        "no claim": "This method gives no guarantee, so there is nothing to refute. "
        + (found if report.lower_bound else "The attacks found no trace of the forgotten rows, which proves nothing."),
    }[report.verdict]


def noise(report: Findings) -> str:
    """What the test of the noise found, or nothing if it was not needed."""
    if (found := report.noise) is None:
        return ""
    start = "The claim rests on secret noise, so the audit repeated a run with the same rows and seeds."
    if spread := found.spread:
        brief = "After a single step of training, the" if spread.single_step else "The"
        meaning = (
            "So the noise is missing, too small, or the same in every run." if found.refutes else "That is enough."
        )
        return (
            f"{start} {brief} certificate states noise of at least {spread.stated:.3g} in each trained weight. "
            f"{spread.weights:,} weights of the two releases show {spread.measured:.3g}, or at the very most "
            f"{spread.at_most:.3g}. {meaning}"
        )
    same = f"differ by {found.distance:.2g}" if found.distance else "are the same"
    other = f"by {found.other_distance:.2g}" if found.other_distance else "not at all"
    meaning = {
        "secret": "So something that the seeds do not give away went into them.",
        "missing": "So the noise is missing, or follows from seeds or a fixed key.",
        "not needed": "So the result ignores those rows, and needs no noise.",
        "untested": (
            "But the two differed before the request as well, so this says nothing. Let the model and the data draw "
            "from the global generators, and on a GPU put `deterministic=True` into `trainer`."
        ),
    }[found.finding]
    if game := report.games.get("matching"):
        meaning += (
            f" From the weights alone, the audit then named which of {game.sets} sets of rows a run had forgotten, "
            f"{game.attack.correct} times in {game.attack.guesses}."
        )
    return f"{start} The two releases' weights {same}, and other forgotten rows change them {other}. {meaning}"


def guarantee(kind: str, epsilon: float | None, delta: float | None) -> str:
    """What a certificate promises, for a reader who does not know ε."""
    if epsilon is None:
        return "There is no guarantee. The method tried to remove the rows' influence, and some of it may remain."
    if not (epsilon or delta):
        return "The result is what training without the forgotten rows gives. Nothing of them is left in the model."
    # The best accuracy of an even-odds test between two (ε, δ)-close distributions.
    best = 1 - (1 - (delta or 0)) * math.exp(-epsilon) / (1 + math.exp(-epsilon))
    condition = " This rests on something that is declared or unproved." if kind == "conditional" else ""
    return (
        "Show anyone either this model or one that never saw the forgotten rows, at even odds, and ask which it is. "
        f"They will be right at most {math.ceil(1000 * best) / 10:g}% of the time, where guessing gives 50%. That is "
        f"the meaning of ε = {epsilon:.3g} and δ = {delta:g}.{condition}"
    )


def differencing(report: Findings) -> str:
    """What the models from before and after give away together."""
    comparison, together = report.comparison, report.games["one_run"].together
    original, unlearned = (comparison.models[name].attacks["loss"].auc for name in ("original", "unlearned"))
    auc = {kind: attack.auc for kind, attack in comparison.differencing.items()}
    shadows = f" With shadow models it reaches {auc['likelihood_ratio']:.2f}." if "likelihood_ratio" in auc else ""
    coins = f", and guesses {together.correct} of {together.guesses} canaries' coins rightly" if together else ""
    return (
        "A certificate covers one released model. An attack that subtracts the scores from before and after tells "
        f"forgotten rows from unseen ones with an estimated AUC of {auc['loss']:.2f}, against {original:.2f} for the "
        f"original alone and {unlearned:.2f} for the unlearned model alone.{shadows} It tells who asked to be "
        f"forgotten from who stayed with an AUC of {comparison.withdrawal_auc:.2f}{coins}. Withdraw the earlier model "
        "when you release the new one."
    )


def bounds_table(report: Findings) -> list[list[str]]:
    """Each game's attack and control beside the claim, with a line of headings."""

    def line(name: str, game: Game, score: Score, finding: str) -> list[str]:
        claim = "none" if game.epsilon is None else f"{game.epsilon:.3g}"
        return [name, f"{score.correct} of {score.guesses}", f"{score.bound:.2f}", claim, finding]

    table = [["Lower bounds", "Right guesses", "ε is at least", "Claimed ε", "Finding"]]
    for key, game in report.games.items():
        finding = "no claim" if game.epsilon is None else "REFUTED" if game.refutes else "not refuted"
        control = "control: plain training, no unlearning" if game.plain_control else "control: no unlearning"
        table.append(line(f"{GAMES[key]}, unlearned model", game, game.attack, finding))
        if game.other_try:
            table.append(line(f"{GAMES[key]}, the stronger of two tries", game, game.other_try, "needs both"))
        missed = "TOO FEW GUESSES" if game.control.correct == game.control.guesses else "MISSED"
        table.append(line(f"{GAMES[key]}, {control}", game, game.control, "caught" if game.has_power else missed))
    return table


def comparison_table(report: Findings) -> list[list[str]]:
    """The three models' figures, with a line of headings."""
    models = report.comparison.models
    table = [["Estimates", *(name.capitalize() for name in models)]]
    for rows in ("retained", "forgotten", "test"):
        table.append([f"Accuracy on {rows} rows", *(f"{getattr(m, f'{rows}_accuracy'):.1%}" for m in models.values())])
    for key in models["original"].attacks:
        table.append([f"Membership AUC, {ATTACKS[key]}", *(f"{m.attacks[key].auc:.2f}" for m in models.values())])
        found = (f"{m.attacks[key].found:.0%}" for m in models.values())
        table.append([f"Found at {FALSE_ALARMS:.0%} false alarms, {ATTACKS[key]}", *found])
    table.append(["Seconds", *(f"{m.seconds:.2f}" for m in models.values())])
    table.append(["Cost against training", *(f"{m.seconds / models['original'].seconds:.0%}" for m in models.values())])
    return table
