"""Ranks runs by the metric that picked their best checkpoints, and finds the settings in which they differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfmp.checkpoints.stored_settings import setting_text
from tfmp.report.history import Event, History, field, metric


@dataclass(frozen=True)
class Score:
    value: float
    step: int
    seconds: float | None  # of training, to get there


@dataclass(frozen=True)
class Place:
    run_number: int
    rank: int
    score: Score


@dataclass(frozen=True)
class Ranking:
    groups: list[list[Place]]  # only the runs of one group can be compared
    unscored: list[int]
    notes: list[str]


def best_score(run: History) -> Score | None:
    """As training judged it, since scores from before a change of the evaluation set no longer count."""
    read = metric(run.eval_metric)
    scored = [(event, value) for event in run.of("eval") if event["step"] and (value := read(event)) is not None]
    if not scored:
        return None
    judged = [pair for pair in scored if pair[0].get("is_best")]
    event, value = judged[-1] if judged else min(scored, key=lambda pair: _cost(run, pair[1]))
    return Score(value, event["step"], field("training_seconds")(event))


def rank(runs: Sequence[History]) -> Ranking:
    scores = {number: score for number, run in enumerate(runs) if (score := best_score(run))}
    costs = {number: _cost(runs[number], score.value) for number, score in scores.items()}
    terms = {number: _terms(runs[number]) for number in scores}
    groups = []
    for shared in dict.fromkeys(tuple(each.values()) for each in terms.values()):
        members = sorted((n for n in scores if tuple(terms[n].values()) == shared), key=costs.__getitem__)
        groups.append([Place(n, 1 + sum(costs[m] < costs[n] for m in members), scores[n]) for n in members])
    notes = []
    if len(groups) > 1:
        notes.append(
            f"These runs are not all comparable: they differ in {_differences(list(terms.values()))}. "
            "Each table ranks the runs that are."
        )
    unchecked = [runs[p.run_number] for group in groups if len(group) > 1 for p in group]
    if names := [run.name for run in unchecked if run.is_keras or not run.judged_by]:
        notes.append(f"tfmp cannot tell whether these were evaluated on the same data: {', '.join(names)}.")
    return Ranking(groups, [number for number in range(len(runs)) if number not in scores], notes)


def differing_settings(runs: Sequence[History]) -> dict[str, list[str | None]]:
    """For each key, every run's value. A run whose config is unreadable makes no key differ."""
    known = [run.settings for run in runs if run.settings is not None]
    return {
        key: [setting_text(run.settings[key]) if run.settings and key in run.settings else None for run in runs]
        for key in dict.fromkeys(key for settings in known for key in settings)
        if any(settings.get(key) != known[0].get(key) for settings in known)
    }


def _cost(run: History, value: float) -> float:
    return value if run.is_lower_better else -value


def _terms(run: History) -> Event:
    """What two scores must share to be compared."""
    return {
        "the metric": (run.eval_metric, run.is_lower_better),
        "the task": run.is_keras,
        "the evaluation set": None if run.is_keras else run.judged_by,
        "the tokenizer, on which a loss depends": run.tokenizer if run.eval_metric == "loss" else None,
        "how BLEU is computed": str(run.latest("eval").get("bleu_signature")) if run.eval_metric == "bleu" else None,
    }


def _differences(terms: list[Event]) -> str:
    """The first that tells each pair apart, since another metric also changes the terms after it."""
    firsts = {next((name for name in one if one[name] != other[name]), None) for one in terms for other in terms}
    return " and in ".join(name for name in terms[0] if name in firsts)
