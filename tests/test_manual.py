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
from PIL import Image
from support import ROOT, SAMPLE, cli

import modeltool
from modeltool.cli.main import main

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# driver/test_recipes.py and test_guides.py run the others, on models of their own.
RUN_ON_THE_SAMPLE = [page for page in PAGES if page.name != "models.md" and page.parent.name != "guides"]


def examples(page):
    return re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text(), re.DOTALL)


def copy_the_sample():
    for name in ("fashion.pth", "calib.npz", "test.npz", "modeltool.toml"):
        shutil.copy(SAMPLE / name, name)


@pytest.mark.parametrize("page", [page for page in RUN_ON_THE_SAMPLE if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, shared_exports):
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


def readme_commands():
    """The arguments of each command in the README's blocks, but for its list of the commands' names."""
    found = re.findall(r"^modeltool (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    commands = [shlex.split(line, comments=True) for line in found if line.split()[0] in main.commands]
    return [words for words in commands if "|" not in words]


def save_pictures(archive, folder, count):
    """A folder for each class, named as the sample's checkpoint names it."""
    classes, arrays = modeltool.inspect(SAMPLE / "fashion.pth").manifest.inputs.classes, np.load(SAMPLE / archive)
    for number, (pixels, label) in enumerate(zip(arrays["x"][:count], arrays["y"], strict=False)):
        Path(folder, classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(folder, classes[label], f"{number}.png"))


def test_the_readmes_commands_run(shared_exports):
    """The sample stands for the user's model and pictures."""
    shutil.copytree(SAMPLE, "sample_models", ignore=shutil.ignore_patterns(".*", "*-out"))
    shutil.copy(SAMPLE / "fashion.pth", "model.pth")
    save_pictures("calib.npz", "calib_images", 100)
    save_pictures("test.npz", "val_images", 200)
    Image.fromarray(np.load(SAMPLE / "test.npz")["x"][0]).save("photo.jpg")
    commands = readme_commands()
    assert ["run", "sample_models"] in commands and {"init", "predict"} <= {words[0] for words in commands}
    for name, *arguments in commands:
        assert cli(name, *arguments).stdout


def test_the_readme_names_every_command():
    named = re.findall(r"(?:modeltool|\|) ([a-z-]+)", (ROOT / "README.md").read_text())
    assert main.commands.keys() - set(named) == {"completion"}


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
        f'[model]\npath = "fashion.pth"\n[quantize]\nweights_only = true\n[gates]\n{gate}\n'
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
