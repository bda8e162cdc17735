"""A job from the file that comes in to the files that go out, with a real model."""

import json

import pytest

import tfmp
from tests.pretrained import imported
from tests.support import tiny_arguments
from tfmp.checkpoints.run_directory import RunDirectory

pytestmark = pytest.mark.framework
UNITS = ("red dog.", 'two <ph id="1"/> cat.', '<pc id="2">{0}</pc>', "big Ω tree 47.")


def test_an_xliff_job_is_filled_in_its_own_languages_with_its_terms_and_its_problems_are_listed(cli, tmp_path):
    run, job, terms = imported("nllb", tmp_path / "run"), tmp_path / "job.xlf", tmp_path / "terms.csv"
    units = "".join(
        f'<unit id="u{n}"><segment><source>{text}</source></segment></unit>\n' for n, text in enumerate(UNITS)
    )
    job.write_text(f'<xliff version="2.0" srcLang="en-US" trgLang="de-AT"><file id="f">\n{units}</file></xliff>')
    terms.write_text("de;en\nBaum;dog\n")
    given = ("translate", "--model_dir", run, "--input", job, "--beam_size", 1, "--output", tmp_path / "out.xlf")
    log = cli.ok(*given, "--glossary", terms, "--problems", tmp_path / "problems").err
    targets = [part.split("</target>")[0] for part in (tmp_path / "out.xlf").read_text().split("<target>")[1:]]
    assert "Baum" in targets[0] and targets[1].count('<ph id="1"/>') == 1 and targets[2] == UNITS[2]
    records = [json.loads(line) for line in (tmp_path / "problems").read_text().splitlines()]
    assert [(each["line"], each["unit"], each["kind"]) for each in records] == [(3, "u1", "code"), (5, "u3", "unknown")]
    assert "47 is missing" in records[1]["detail"] and "2 of 4 segment(s) are flagged" in log
    assert "de-AT" in cli.refused(*given, "--target_language", "fr")
    assert "is the input" in cli.refused(*given, "--problems", job) and "XLIFF" in cli.refused(*given, "--with_scores")


@pytest.mark.slow
def test_a_model_learns_stand_ins_marked_terms_and_a_tag_that_instructs_it(cli, tmp_path):
    words = [a + b + c for a in "bdfgk" for b in "aeiou" for c in "lmnprst"]
    terms = dict(zip(words, words[::-1], strict=True))
    pairs = [(f"see {a} now", f"sieh {terms[a]} an") for a in words[:150]]
    pairs += [(f"<loud> see {{{n}}} now", f"SIEH {{{n}}} AN") for n in range(20)]
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    (tmp_path / "terms.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in terms.items()))
    settings = (
        f"data.train={{path: {tmp_path / 'pairs.tsv'}}}",
        f"data.glossary={tmp_path / 'terms.tsv'}",
        "data.eval=null",
    )
    settings += ("data.vocab_size=290", "train.max_steps=400", "train.log_every=400", "model.dropout=0", "xla=null")
    run = tmp_path / "run"
    assert "with marked terms" in cli.ok("train", *tiny_arguments(run, *settings)).err
    assert RunDirectory(run).read_config().decoding.source_tags == ("<loud>",)
    ours = tfmp.Translator(run, device="cpu")
    assert ours.translate(["<loud> see https://a.org/Ω now"]) == ["SIEH https://a.org/Ω AN"]

    (tmp_path / "new.tsv").write_text("".join(f"see {a} now\tsieh {terms[a]} an\n" for a in words[150:]))
    evaluate = ("evaluate", "--model_dir", run, "--source", tmp_path / "new.tsv", "--json")
    without, given = (json.loads(cli.ok(*evaluate, *more).out) for more in ((), ("--glossary", tmp_path / "terms.tsv")))
    assert (given["terms"], given["term_accuracy"], without["term_accuracy"]) == (25, 1, None)
    assert given["chrf"] > without["chrf"] + 10 and given["problems"]["term"] == 0
    with pytest.raises(tfmp.TfmpError, match="trained on de"):
        ours.translate(["see"], target_language="fr")
