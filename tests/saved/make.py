"""Save every case with its answers, for all later releases to open: python -m tests.saved.make

The archive is named after the version. That of a published release is never written again.
"""

import argparse
import sys
import zipfile
from pathlib import Path

from .case import FOLDER, record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=FOLDER.parent.parent, help="the checkout to run")
    parser.add_argument("--commit", help="joins the archive's name, where its version has one already")
    arguments = parser.parse_args()
    source = arguments.source.resolve()
    sys.path.insert(0, str(source))
    import gpytorch_metric as gm

    from . import cases, with_botorch

    if not Path(gm.__file__).is_relative_to(source):
        parser.error(f"{source} holds no gpytorch_metric.")
    path = FOLDER / f"{'-'.join(filter(None, (gm.__version__, arguments.commit)))}.zip"
    if path.exists():
        parser.error(f"{path} exists. If that release is not published yet, delete it first.")
    files = {
        f"{name}/{suffix}": content
        for name, case in (cases.CASES | with_botorch.CASES).items()
        for suffix, content in record(case).items()
    }
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in files.items():
            archive.writestr(zipfile.ZipInfo(member), content, zipfile.ZIP_LZMA)
    print(f"{len(files)} files by {gm.__file__} are in {path}")


if __name__ == "__main__":
    main()
