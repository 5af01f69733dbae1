"""The chart shows the figures of a run. No test here asserts a time."""

import json
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks import chart, report, runner
from benchmarks.case import OURS
from benchmarks.devices import DEVICES

pytest.importorskip("sklearn")

CPU = DEVICES["cpu"]
CASES = {case.name: case for case in CPU.cases(None)}


def results(*ratios, seed=None, **fields):
    """Of the first headline cases, where our time is 1."""
    outcomes = [
        runner.Outcome(
            CASES[name], {OURS: [1], "JAX": [1e4], "NumPy BLAS [2] x": [ratio]}, **fields
        )
        for name, ratio in zip(chart.HEADLINES, ratios, strict=False)
    ]
    return report.as_json(CPU, outcomes, {"seed": seed}) | {"hardware": "A <fast> & cheap chip"}


def parsed(file):
    """Its texts, its background and its bars."""
    root = ElementTree.parse(file).getroot()
    background, *bars = root.findall("{*}rect")
    return {each.text: each.attrib for each in root.findall("{*}text")}, background, bars


@pytest.fixture
def main(monkeypatch):
    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
        command.main()

    return main


def test_with_no_filter_the_chart_selects_its_cases(main, tmp_path, capsys):
    main("--chart", tmp_path / "chart.svg", "--list")
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(chart.HEADLINES)


def test_each_bar_goes_from_one_to_its_ratio_on_a_log_axis(tmp_path):
    chart.draw(results(0.2, 1, 2, 50, *[3] * 10), file := tmp_path / "chart.svg")
    texts, background, bars = parsed(file)
    ticks = {text[:-1]: float(each["x"]) for text, each in texts.items() if "text-anchor" in each}
    assert list(ticks) == ["0.2", "0.5", "1", "2", "5", "10", "20", "50"]
    assert ticks["10"] - ticks["1"] == pytest.approx(ticks["2"] - ticks["0.2"], abs=0.2)
    for bar, ends in zip(bars, [("0.2", "1"), ("1", "1"), ("1", "2"), ("1", "50")], strict=False):
        left, width = float(bar.get("x")), float(bar.get("width"))
        assert [left, left + width] == pytest.approx([ticks[end] for end in ends], abs=0.2)
    assert len(bars) == len(chart.HEADLINES)
    assert bars[0].get("fill") != bars[2].get("fill")
    notes = {f"{x}\N{MULTIPLICATION SIGN} NumPy BLAS" for x in ("0.20", "1.00", "2.0", "50")}
    assert {*chart.HEADLINES.values(), *notes, "A <fast> & cheap chip."} <= set(texts)
    assert background.get("fill") == "#ffffff"
    assert file.stat().st_size < 40_000


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"missing": ["PyTorch"]}, "NumPy BLAS *"),
        ({"skipped": ["PyTorch"]}, "Not every peer ran"),
        ({"failures": {OURS: "wrong"}}, "no result"),
    ],
)
def test_the_chart_says_what_did_not_run(tmp_path, fields, note):
    chart.draw(results(2, **fields), file := tmp_path / "chart.svg")
    assert note in file.read_text("utf-8")


def test_a_saved_run_gives_the_same_chart(main, tmp_path):
    saved, first, second = (tmp_path / name for name in ("run.json", "first.svg", "second.svg"))
    main(
        "transcendental: exp 1e5", "--quick", "--peers", "NumPy", "--json", saved, "--chart", first
    )
    main("--load", saved, "--chart", second)
    assert first.read_bytes() == second.read_bytes()
    texts, _, bars = parsed(first)
    assert len(bars) == 1
    assert {"exp of 100,000 floats", f"{CPU.hardware()}."} <= set(texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--chart a.svg --seed 1", "no --seed"),
        ("--chart a.svg checked", "none of its cases"),
        ("--chart absent/a.svg", "no folder absent"),
        ("--chart a.svg --load seeded.json", "no --seed"),
        ("--chart a.svg --load other.json", "not a file that --json wrote"),
        ("--load seeded.json", "needs --chart"),
        ("--airfoil absent.csv", "no file absent.csv"),
    ],
)
def test_bad_options_are_refused(main, monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "seeded.json").write_text(json.dumps(results(2, seed=1)))
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit):
        main(*arguments.split())
    assert message in capsys.readouterr().err
    assert not (tmp_path / "a.svg").exists()
