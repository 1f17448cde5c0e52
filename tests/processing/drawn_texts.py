"""Drawn text models, as transformers' folders and as graphs beside their config. `drawn` has the rules."""

import functools
from dataclasses import dataclass
from pathlib import Path

import application
import numpy as np
import onnxruntime
import torch
from drawn import run_command
from texts import TEXTS, tiny_bert

import modeltool

PROBLEMS = (None, "single_label_classification", "multi_label_classification", "regression")
_TRIED = ["a b c d", "P o n m l k j i h g"]


@dataclass(frozen=True)
class Draw:
    seed: int
    problem: str | None
    width: int
    is_graph: bool
    command: str
    is_all_stated = True  # by the config


def draw(seed):
    random = np.random.default_rng(seed)
    problem, command = PROBLEMS[random.integers(4)], ("predict", "export", "quantize")[random.integers(3)]
    width = int(random.choice((1, 3) if problem == "regression" else (2, 3, 6, 7)))
    return Draw(seed, problem, width, command != "export" and bool(random.random() < 0.5), command)


def outcome(case):
    torch.manual_seed(case.seed)
    settings = {"id2label": {at: f"kind {at}" for at in range(case.width)}, "problem_type": case.problem}
    model, tokenizer = tiny_bert("BertForSequenceClassification", "bert", **settings)
    model.requires_grad_(False)
    Path("texts.txt").write_text("\n".join(TEXTS))
    source, options = "bert", {}
    if case.is_graph:
        source, options, names = "bert/model.onnx", {"tokenizer": "bert"}, ["input_ids", "attention_mask"]
        example = tuple(tokenizer(_TRIED, padding=True, return_tensors="pt")[name] for name in names)
        axes = {name: {0: "batch", 1: "tokens"} for name in names} | {"logits": {0: "batch"}}
        torch.onnx.export(
            model, example, source, dynamo=False, input_names=names, output_names=["logits"], dynamic_axes=axes
        )
    wanted = [model(**tokenizer(text, return_tensors="pt")).logits[0] for text in _TRIED]
    checks = (
        functools.partial(_check_predictions, case, wanted),
        functools.partial(_check_file, case, wanted, tokenizer),
    )
    return run_command(case, source, "texts.txt", _TRIED, options, *checks)


def _check_file(case, wanted, tokenizer, path, tolerance):
    description, session = application.description_of(path), onnxruntime.InferenceSession(path)
    (step,), (head,) = description["before"], description["heads"]
    for text, logits in zip(_TRIED, wanted, strict=True):
        tokens = tokenizer(step["prefix"] + text, return_tensors="np")
        (values,) = session.run(None, {port["name"]: tokens[port["name"]] for port in description["inputs"]})
        found = {"outputs": {"logits": values}, "labels": None}
        if head["after"]:
            application.follow(head["after"], found)
            found["names"] = [head["classes"][label] for label in found["labels"]]
        _check_answer(case, logits, found, tolerance)
    return _check_predictions(case, wanted, modeltool.predict(path, _TRIED, tokenizer="bert"), tolerance)


def _check_predictions(case, wanted, report, tolerance):
    for logits, found in zip(wanted, report.predictions, strict=True):
        _check_answer(case, logits, vars(found), tolerance)
    if report.predictions[0].labels is None:
        return "raw"
    return "assumed" if any("is assumed to hold" in text for text in report.warnings) else "decoded"


def _check_answer(case, logits, found, tolerance):
    assert (found["labels"] is None) == (case.problem == "regression")
    if found["labels"] is None:
        assert np.abs(np.ravel(found["outputs"]["logits"]) - logits.numpy()).max() < 6 * tolerance, "values"
        return
    chances = logits.sigmoid() if case.problem == "multi_label_classification" else logits.softmax(0)
    assert np.abs(chances.numpy()[found["labels"]] - found["scores"]).max() < 2 * tolerance, "scores"
    assert list(found["names"]) == [f"kind {label}" for label in found["labels"]], "names"
