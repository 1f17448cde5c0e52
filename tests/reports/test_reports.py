"""The files that a run writes, each read back by a parser of its format."""

import csv
import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import SAMPLE

import modeltool
from modeltool.reports.history import with_row
from modeltool.reports.html import run_html
from modeltool.reports.junit import run_junit
from modeltool.reports.pipeline import run_markdown
from modeltool.verify.verdict import Verdict

HOSTILE = '=<script>alert(1)</script>|*a*"&\x1b'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return modeltool.run(SAMPLE, output=tmp_path_factory.mktemp("run"), cache=False)


@pytest.fixture
def hostile(report):
    gates = (*report.gates, Verdict(HOSTILE, False, 1.0, 2.0, HOSTILE, HOSTILE))
    return replace(report, passed=False, gates=gates, model=HOSTILE, output=Path("=x.onnx"), warnings=(HOSTILE,))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip() and self.lasttag not in ("style", "title"):
            self.texts.append(text.strip())


def test_the_sample_passes_and_writes_every_report(report):
    document = json.loads((report.folder / "report.json").read_text())
    assert document["passed"] and document["report_version"] == 1 and document["eval"]["top1"] > 90
    assert [one["name"] for one in document["stages"]] == ["checkpoint", "float ONNX", "quantized ONNX"]
    assert len(ElementTree.parse(report.folder / "junit.xml").findall(".//testcase")) == len(report.gates)
    assert "PASSED" in (report.folder / "report.md").read_text().splitlines()[0]
    with (report.folder / "history.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["accuracy"]) == pytest.approx(report.eval.top1)


def test_the_page_is_self_contained_and_has_the_verdict_first(report):
    page = Page((report.folder / "report.html").read_text())
    assert page.texts[0].startswith("PASSED")
    assert {attributes.get("id") for _, attributes in page.tags} >= {
        "gates",
        "stages",
        "layers",
        "drift",
        "weights",
        "flips",
    }
    ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    assert ids[0] == "result" and "changed" not in ids
    paired, figures = report.eval.baseline, " ".join(page.texts[:12])
    assert f"{report.eval.top1:.2f} %" in figures and " ms → " in figures and "B → " in figures
    assert page.texts.count("now wrong") == paired.lost and page.texts.count("now right") == paired.gained
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert links and all(link.startswith("data:") for link in links)


def test_chromium_renders_the_page(report):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    probe = """<script>onload = () => document.title = JSON.stringify({
        images: [...document.images].map(one => one.naturalWidth), overflow: document.body.scrollWidth > innerWidth,
        bars: [...document.querySelectorAll('#stages .bar')].map(one => one.offsetWidth)})</script>"""
    # Before the page's own policy, which forbids scripts.
    Path("page.html").write_text((report.folder / "report.html").read_text().replace("<head>", f"<head>{probe}"))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    flags += " disable-component-update"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        "--user-data-dir=profile",
        Path("page.html").absolute().as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(dom.partition("<title>")[2].partition("</title>")[0])
    assert min(seen["images"]) >= 28 and not seen["overflow"]
    assert seen["bars"][7] / seen["bars"][4] == pytest.approx(
        report.stages[2].size_bytes / report.stages[1].size_bytes, abs=0.03
    )


def test_users_text_stays_text(hostile):
    shown = HOSTILE.replace("\x1b", "\\x1b")
    page = Page(run_html(hostile))
    assert "script" not in dict(page.tags) and shown in page.texts[0] and page.texts[0].startswith("FAILED")
    assert ElementTree.fromstring(run_junit(hostile)).find(".//failure").text == shown
    markdown = run_markdown(hostile)
    rows = [line for line in markdown.splitlines() if "alert" in line and line.startswith("|")]
    assert "<script" not in markdown and [row.replace("\\|", "").count("|") for row in rows] == [5]
    (row,) = csv.DictReader(with_row(Path("none.csv"), hostile, "0").splitlines())
    assert (row["model"], row["failed_gates"]) == ("'=x.onnx", f"'{shown}")


def test_a_history_that_a_spreadsheet_saved_keeps_its_rows_and_columns(report):
    Path("history.csv").write_bytes("\ufeffversion;model;comment\r\n1;old.onnx;très bien\r\n".encode())
    old, new = csv.DictReader(with_row(Path("history.csv"), report, "0").splitlines(), delimiter=";")
    assert (old["comment"], new["comment"], new["model"]) == ("très bien", "", "fashion.int8.onnx")
