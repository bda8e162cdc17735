from tests.support import FIXTURES
from tfmp.checkpoints.manifest import Manifest
from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.report.history import History, read_histories
from tfmp.report.ranking import best_score, differing_settings, rank


def run(*values, metric="bleu", judged_by="newstest", tokenizer="pieces"):
    events = [{"event": "eval", "step": step, metric: value} for step, value in enumerate(values, 1)]
    return History("run", events, f"train: {{eval_metric: {metric}}}", 1, judged_by, tokenizer)


def places(*runs):
    return [[(place.run_number, place.rank) for place in group] for group in rank(runs).groups]


def test_runs_are_ranked_by_their_best_and_equals_share_a_rank():
    runs = run(20, 10), run(5, 30), run(None), run(20)
    assert places(*runs) == [[(1, 1), (0, 2), (3, 2)]]
    assert (rank(runs).unscored, rank(runs).notes) == ([2], [])
    assert places(run(3, metric="loss"), run(4, 2, metric="loss")) == [[(1, 1), (0, 2)]]


def test_runs_on_other_evaluation_sets_are_ranked_apart():
    runs = run(20), run(90, judged_by="easy"), run(25, tokenizer="other")
    assert places(*runs) == [[(2, 1), (0, 2)], [(1, 1)]]
    assert "they differ in the evaluation set." in rank(runs).notes[0]


def test_losses_over_other_tokenizers_are_not_compared():
    assert "the tokenizer" in rank([run(3, metric="loss"), run(2, metric="loss", tokenizer="other")]).notes[0]


def test_a_score_from_before_the_evaluation_set_changed_does_not_count():
    changed = run(90, 20, 15)
    for event, is_best in zip(changed.events, (True, True, False), strict=True):
        event["is_best"] = is_best
    assert best_score(changed).value == 20


def test_a_corpus_differs_by_its_key():
    configs = ("data: {train: [{path: a.tsv, weight: 1}]}", "data: {train: [{path: b.tsv, weight: 1}]}\ntf32: false")
    runs = [History("run", [], config) for config in configs]
    assert differing_settings(runs) == {"data.train.0.path": ["a.tsv", "b.tsv"], "tf32": [None, "false"]}


def test_the_digests_come_from_the_newest_checkpoint(monkeypatch):
    manifest = Manifest(architecture={}, tokenizer="pieces", progress={"selection": {"judged_by": "newstest"}})
    monkeypatch.setattr(RunDirectory, "newest_manifest", lambda _: manifest)
    (history,) = read_histories([FIXTURES / "format_1" / "run"])
    assert (history.judged_by, history.tokenizer) == ("newstest", "pieces")
