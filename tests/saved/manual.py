"""Run the code of an earlier manual on this checkout: python -m tests.saved.manual [revision]"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from ..processes import ROOT, run_script
from ..test_docs import BLOCK

RELEASE_0_1_0 = "9b7efaa"


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default=RELEASE_0_1_0)
    parser.add_argument("--pages", nargs="+", help="such as docs/models.md; by default all")
    arguments, failed = parser.parse_args(), []
    files = git("ls-tree", "-r", "--name-only", arguments.revision, "README.md", "docs").split()
    for page in arguments.pages or [name for name in files if name.endswith(".md")]:
        blocks = BLOCK.findall(git("show", f"{arguments.revision}:{page}"))
        if not blocks:
            continue
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "page.py")
            script.write_text("\n".join(blocks))
            try:
                run_script(script, cwd=folder)
            except AssertionError as error:
                failed.append(page)
                print(f"{page} fails:\n{error}", flush=True)
            else:
                print(f"{page} runs", flush=True)
    raise SystemExit(f"These pages fail: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
