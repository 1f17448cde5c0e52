"""The manual's commands run, and its links and its reference are current."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, SAMPLE, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ON_THE_SAMPLE = [page for page in PAGES if page.name != "models.md"]  # that one is in pipeline/test_recipes.py


def examples(page):
    return re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text(), re.DOTALL)


def copy_the_sample():
    for name in ("fashion.pth", "calib.npz", "test.npz", "modeltool.toml"):
        shutil.copy(SAMPLE / name, name)


@pytest.mark.parametrize("page", [page for page in RUN_ON_THE_SAMPLE if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, quick_export):
    copy_the_sample()
    for name in ("calib.npz", "test.npz"):  # a fifth of each, to save time
        np.savez(name, **{key: array[::5] for key, array in np.load(SAMPLE / name).items()})
    for language, text in examples(page):
        if language == "python":
            exec(text, {})
        elif language == "toml":
            Path("example.toml").write_text(text)
            cli("run", "example.toml")
        else:
            for program, *arguments in map(shlex.split, text.splitlines()):
                assert program == "modeltool" and cli(*arguments).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((.*?)\)", page.read_text())):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_generated_files_are_current():
    for path, text in runpy.run_path(ROOT / "scripts/generate.py")["GENERATED"].items():
        assert text() == path.read_text(), "run scripts/generate.py"


@pytest.mark.parametrize(
    ("gate", "status", "summary"), [("max_size_mb = 1", 0, "PASSED"), ("nonsense = 1", 2, "nonsense")]
)
def test_the_github_action_writes_the_summary_and_keeps_the_status(gate, status, summary):
    copy_the_sample()
    Path("modeltool.toml").write_text(
        f'[model]\npath = "fashion.pth"\n[export]\nexporter = "torchscript"\n'
        f"[quantize]\nweights_only = true\n[gates]\n{gate}\n"
    )
    names = {"CONFIG": ".", "OUTPUT": "out", "GITHUB_STEP_SUMMARY": "summary", "GITHUB_OUTPUT": "outputs"}
    names["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    names["PYTHONIOENCODING"] = "ascii"  # the summary holds symbols that such a console lacks
    done = subprocess.run(["bash", ROOT / "scripts/github-step"], env=os.environ | names, capture_output=True)
    assert done.returncode == status and summary in Path("summary").read_text()
    assert Path("outputs").read_text() == f"model={'' if status else 'out/fashion.int8.onnx'}\n"


CUDA = {"onnxruntime-gpu", "onnxruntime-genai-cuda"}  # the plain onnxruntime-genai would bring the plain onnxruntime


@pytest.mark.parametrize(
    ("extras", "wanted"),
    [
        ("", {"onnxruntime", "onnxruntime-genai"}),
        ("cuda, Ultralytics openvino", CUDA | {"ultralytics", "pycocotools", "openvino"}),
        ("cuda genai", CUDA | {"transformers", "jiwer", "scipy"}),
    ],
)
def test_the_action_and_the_image_install_a_list_of_extras(extras, wanted):
    def packages(*arguments):
        done = subprocess.run([sys.executable, "scripts/requirements.py", *arguments], cwd=ROOT, capture_output=True)
        return {line.partition(">=")[0] for line in done.stdout.decode().split()}

    assert packages(extras) - (packages("cpu") - {"onnxruntime", "onnxruntime-genai"}) == wanted
    assert not packages(f"{extras} nonsense")
