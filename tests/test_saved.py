"""Pickles and checkpoints of every release open, give the answers that they gave, and can go on."""

import importlib.util
import pickle
import pickletools
import re
import zipfile

import pytest
import torch

import gpytorch_metric as gm

from .saved.case import FOLDER, assert_answers_as_saved, plain, read, saved_files
from .saved.cases import CASES

NEVER_SAVED = {
    "Space": "abstract; a user's subclass is saved",
    "Profile": "abstract; a user's subclass is saved",
    "CompactProfile": "abstract",
    "ExactGP": "abstract; a user's subclass is saved",
    "KnownNoise": "an argument; the likelihood that it makes is saved",
    "Average": "an argument; a model that has observed one is saved",
    "ManifoldNormal": "a prediction; the model that gives it is saved",
    "NormalMixture": "a prediction; the model that gives it is saved",
    "Response": "a prediction; the model that gives it is saved",
    "Gradient": "an argument; a model that has observed one is saved",
    "Sensor": "an argument; one is saved with the answers of a tracker",
    "Category": "a named tuple of text and numbers",
    "Scores": "a named tuple of numbers",
    "OrientedBox": "a named tuple of tensors",
    "Tracker": "the base of the two trackers",
}


@pytest.mark.parametrize("identifier", saved_files(CASES))
def test_answers_are_as_saved(identifier):
    assert_answers_as_saved(identifier, CASES)


def test_no_saved_case_was_dropped():
    for path in FOLDER.glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            names = {member.split("/")[0] for member in archive.namelist()}
        assert {name for name in names - set(CASES) if not name.startswith("SingleTaskGP")} == set()


def test_every_public_class_is_saved():
    pickles = [read(identifier) for identifier in saved_files(CASES) if identifier.endswith("/pickle")]
    words = {
        word for content in pickles for _, word, _ in pickletools.genops(content) if isinstance(word, str)
    }
    modules = [gm, gm.design, gm.diagnostics, gm.tracking]
    if importlib.util.find_spec("gpytorch_metric.sklearn"):
        modules.append(importlib.import_module("gpytorch_metric.sklearn"))
    classes = {
        name for module in modules for name in module.__all__ if isinstance(getattr(module, name), type)
    }
    assert classes - words - set(NEVER_SAVED) == set(), "Add a case to tests/saved/cases.py, and run make.py."


@pytest.mark.parametrize(
    "name", [name for name in CASES if re.search("GP|prediction|fantasy|Paths|Watch", name)]
)
def test_a_new_pickle_names_no_solver_and_answers_alike(name):
    thing, *arguments = CASES[name].make()
    content = pickle.dumps(thing)
    assert re.findall(rb"gpytorch_metric\.(?:solvers|linalg)[\w.]*", content) == []
    found, expected = (CASES[name].ask(each, *arguments) for each in (pickle.loads(content), thing))
    for question, answer in expected.items():
        torch.testing.assert_close(plain(found[question]), plain(answer), equal_nan=True)
