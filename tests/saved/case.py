"""What a saved case is, and the archives that hold one release's cases."""

import functools
import io
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

FOLDER = Path(__file__).parent


class Case(NamedTuple):
    #: Returns the object to save, and the arguments after it that `ask` needs. Those are saved too.
    make: Callable[[], tuple]
    #: Uses the object and returns a dictionary of plain answers.
    ask: Callable[..., dict]
    #: Builds the object that loads its checkpoint, if it has one.
    blank: Callable[[], Any] | None = None


class Roughly(NamedTuple):
    """An answer that a later release may improve, to within an absolute tolerance."""

    value: Any
    tolerance: float


def plain(answer):
    value = answer.value if isinstance(answer, Roughly) else answer
    return (
        value if isinstance(value, str) else torch.as_tensor(value).detach().as_subclass(torch.Tensor).clone()
    )


def as_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def record(case):
    """The files of one case, by their suffixes."""
    torch.manual_seed(0)
    thing, *arguments = case.make()
    files = {"pickle": pickle.dumps(thing)}
    if case.blank is not None:
        files["checkpoint"] = as_bytes(thing.checkpoint())
    answers = {name: plain(answer) for name, answer in case.ask(thing, *arguments).items()}
    return files | {"answers": as_bytes({"arguments": arguments, "answers": answers})}


def saved_files(cases):
    """An identifier `release/case/suffix` for each stored pickle and checkpoint of these cases."""
    found = []
    for path in sorted(FOLDER.glob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            members = [member.rpartition("/") for member in archive.namelist()]
        found += [
            f"{path.stem}/{name}/{kind}" for name, _, kind in members if name in cases and kind != "answers"
        ]
    return found


@functools.cache
def _archive(release):
    return zipfile.ZipFile(io.BytesIO((FOLDER / f"{release}.zip").read_bytes()))


def read(identifier):
    release, member = identifier.split("/", 1)
    return _archive(release).read(member)


def assert_answers_as_saved(identifier, cases):
    release, name, kind = identifier.split("/")
    case, content = cases[name], read(identifier)
    if kind == "pickle":
        thing = pickle.loads(content)
    else:
        thing = case.blank().load_checkpoint(torch.load(io.BytesIO(content), weights_only=True))
    # Imported here, since `make` also records releases that have no Sensor.
    from gpytorch_metric.tracking import Sensor

    with torch.serialization.safe_globals([Sensor]):
        stored = torch.load(io.BytesIO(read(f"{release}/{name}/answers")), weights_only=True)
    answers = case.ask(thing, *stored["arguments"])
    for question, expected in stored["answers"].items():
        answer = answers[question]
        if isinstance(expected, str):
            assert answer == expected, question
            continue
        precision = 1e-4 if expected.dtype == torch.float32 else 1e-6
        tolerance = answer.tolerance if isinstance(answer, Roughly) else precision / 10
        torch.testing.assert_close(
            plain(answer),
            expected,
            rtol=precision,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, question=question: f"{question}: {text}",
        )
