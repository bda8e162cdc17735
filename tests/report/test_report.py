import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.support import ROOT, events, tiny_arguments
from tfmp.checkpoints.manifest import FORMAT
from tfmp.report import facts
from tfmp.report.charts import Chart, Series
from tfmp.report.drawing import colour_of, draw
from tfmp.report.history import History, field, in_fp32

pytestmark = pytest.mark.framework
MARKUP = "\"'><img src=x.png><script>$\\frac{$ & ü"
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.charts = re.findall(r"<figcaption><h3>(.*?) ?<", source)
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def start(step=0, **fields):
    return {"event": "start", "step": step, "precision": "fp16", "gpu_names": ["GPU", "GPU"]} | fields


def train(step, **fields):
    gpus = [{"utilization": 0.9, "tensor_activity": share} for share in (0.4, 0.6)]
    speed = {"tokens_per_s": 6000, "speedup_vs_fp32": 3, "mfu": 0.25, "gpus": gpus, "training_seconds": step}
    update = {"loss": 80 / step, "grad_norm": 1, "learning_rate": 1e-3, "loss_scale": 1024, "skipped_steps": 1}
    return {"event": "train", "step": step} | speed | update | fields


def evaluation(step, bleu):
    return {"event": "eval", "step": step, "training_seconds": step, "loss": 3.0, "bleu": bleu}


def write_run(folder, *logged):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": FORMAT}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(event) + "\n" for event in logged))
    return folder


def in_chromium(page):
    command = [sys.executable, ROOT / "scripts" / "check_report.py", page]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def report(cli, tmp_path):
    def make(*runs):
        cli.ok("report", *runs, "--output", tmp_path / "report.html")
        return Page((tmp_path / "report.html").read_text("utf-8"))

    return make


@pytest.fixture
def run_with_markup(tmp_path):
    check = dict.fromkeys(("name", "status", "detail", "remedy"), MARKUP)
    began = start(checks=[check], gpu_names=[MARKUP], versions={MARKUP: MARKUP}, precision=MARKUP)
    run = write_run(tmp_path / MARKUP, began, train(10), train(20), evaluation(20, 5))
    (run / "config.yml").write_text(f"</pre>{MARKUP}", "utf-8")
    return run


def test_a_real_resumed_run_is_reported(cli, report, tmp_path):
    for steps in (2, 4):
        cli.ok("train", *tiny_arguments(tmp_path / "run", f"train.max_steps={steps}"))
    page = report(tmp_path / "run")
    assert f"last training loss{events(tmp_path / 'run', 'train')[-1]['loss']:.3f}" in page.text
    assert "Resumed at steps2" in page.text
    assert {"Loss by step", "Loss by time", "Throughput"} <= set(page.charts)
    assert "Not measured: BLEU by step, BLEU by time, GPU use, Loss scale." in page.text


def test_the_headline_gives_speeds_since_the_last_start_and_the_best_bleu_ever():
    before = [start(), *(train(step, tokens_per_s=1) for step in (2, 4, 6, 10)), evaluation(10, 30.0)]
    after = [train(step, tokens_per_s=speed) for step, speed in ((20, 5000), (30, 9000), (35, None), (40, 5500))]
    run = History("run", [*before, start(10), *after, evaluation(40, 20.0)], None)
    assert list(facts.headline(run).values()) == ["5,500", "3.00x", "25.0%", "50%", "2.000", "30.0"]


def test_the_baseline_is_the_one_behind_the_logged_speed_up():
    assert in_fp32("tokens_per_s")(train(1)) == 2000
    assert in_fp32("tokens_per_s")(train(1, speedup_vs_fp32=None)) is None


def test_a_null_is_a_gap_in_the_line():
    run = History("run", [train(step, loss=None) if step == 3 else train(step) for step in range(1, 6)], None)
    svg = draw(Chart("Loss", (Series("loss", field("loss")),)), [run])
    line = re.search(rf'<path d="([^"]*)"[^>]*stroke: {colour_of(0)}', svg)[1]
    assert re.findall("[ML]", line) == ["M", "L", "M", "L"]


def test_a_run_in_progress_with_nulls_is_reported(report, tmp_path):
    nulls = dict.fromkeys(train(1)) | {"event": "train", "step": 10}
    run = write_run(tmp_path / "run", start(), nulls, evaluation(10, None))
    with (run / "metrics.jsonl").open("a") as stream:
        stream.write('{"event": "train", "step": 20, "lo')
    page = report(run)
    assert "2 x GPU · step 10" in page.text
    assert page.text.count("not measured") == 6
    assert page.charts == ["Loss by step", "Loss by time"]


def test_a_run_that_has_logged_nothing_says_so(report, tmp_path):
    assert "no step logged yet" in report(write_run(tmp_path / "run")).text


def test_runs_of_one_name_are_told_apart(report, tmp_path):
    runs = [write_run(tmp_path / parent / "run", start(), train(10), train(20)) for parent in "ab"]
    page = report(*runs)
    assert all(str(run) in page.text for run in runs)
    assert all(f"stroke: {colour_of(number)}" in (tmp_path / "report.html").read_text("utf-8") for number in (0, 1))


def keras_run(folder, *errors):
    began = start(task="keras", model="net, 10 weights", eval_metric=MARKUP, eval_mode="min")
    lines = [train(step, tokens_per_s=None, examples_per_s=640, metrics={MARKUP: 0.9, "auc": 0.5}) for step in (5, 10)]
    evaluations = [
        {"event": "eval", "step": 5 * number, "loss": 1.0, "metrics": {MARKUP: error}}
        for number, error in enumerate(errors, 1)
    ]
    return write_run(folder, began, *lines, *evaluations)


def test_a_keras_run_is_reported_in_examples_and_by_its_own_metrics(report, tmp_path):
    page = report(keras_run(tmp_path / "run", 0.25, 0.5))
    assert all(text in page.text for text in ("examples/s640", f"best {MARKUP}0.2500", "Modelnet, 10 weights"))
    assert {"auc by step", "Throughput"} <= set(page.charts)
    assert "BLEU" not in page.text and "token" not in page.text.lower()
    assert not page.tags & {"img", "script"}


def test_several_runs_are_ranked_with_only_the_settings_that_differ(report, tmp_path):
    runs = [keras_run(tmp_path / name, *errors) for name, errors in (("worse", [0.5]), ("better", [0.25]), ("new", []))]
    for run, rate in zip(runs, (0.1, 0.2), strict=False):
        (run / "config.yml").write_text(f"seed: 1\noptimizer: {{learning_rate: {rate}}}\n")
    page = report(*runs, write_run(tmp_path / "ende", start(), train(10), evaluation(10, 30.0)))
    assert re.search("1better0.25000.*2worse0.50000.*-ende30.00", page.text)
    assert "they differ in the metric." in page.text
    assert "cannot tell whether these were evaluated on the same data: better, worse." in page.text
    assert "for want of an evaluation: new." in page.text
    assert "optimizer.learning_rate0.10.2--" in page.text and "seed" not in page.text
    assert "for want of a readable config.yml: new, ende." in page.text
    assert {"Throughput in examples", "Throughput in tokens"} <= set(page.charts)
    assert not page.tags & {"img", "script"}


def test_users_text_stays_text(report, run_with_markup):
    page = report(run_with_markup)
    assert not page.tags & {"img", "script"}
    assert f"Remedy: {MARKUP}" in page.text
    assert f"</pre>{MARKUP}" in page.text


def test_bad_input_is_refused(cli, tmp_path):
    run = write_run(tmp_path / "run", start())
    assert f"{tmp_path} is not a run directory" in cli.refused("report", run, tmp_path)
    assert "ends in .html" in cli.refused("report", run, "--output", run / "metrics.jsonl")
    (tmp_path / "file").touch()
    assert "Cannot write" in cli.refused("report", run, "--output", tmp_path / "file" / "report.html")
    (run / "config.yml").mkdir()
    assert f"Cannot read {run / 'config.yml'}" in cli.refused("report", run)


@needs_chromium
def test_chromium_shows_every_chart_with_no_error_and_no_request(report, run_with_markup, tmp_path):
    report(run_with_markup)
    outcome = in_chromium(tmp_path / "report.html")
    assert (outcome.returncode, outcome.stdout) == (0, "10 charts, 0 console messages, 0 requests\n"), outcome.stderr


@needs_chromium
def test_the_browser_check_notices_errors_and_requests(tmp_path):
    (tmp_path / "bad.html").write_text("<img src=missing.png><script>console.error('broken')</script>")
    outcome = in_chromium(tmp_path / "bad.html")
    assert outcome.returncode == 1
    assert "1 requests" in outcome.stdout
    assert "broken" in outcome.stdout
