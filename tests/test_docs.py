"""`python -m tests.test_docs` regenerates the support table."""

import re
import runpy
import sys

import pytest

import vicinal as vc
from tests.support.processes import ROOT
from vicinal.runtime import registry

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TABLE = re.compile(r"^\| kernel \|.*\n(\|.*\n)*", re.MULTILINE)


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_every_snippet_runs(name, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_backends", registry._backends.copy())
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"  # tracers read a function's source
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)))
    runpy.run_path(str(script))


def test_every_public_name_is_documented():
    text = "".join(PAGES.values())
    assert [name for name in vc.__all__ if name not in text or not getattr(vc, name).__doc__] == []


def update_support_table(page):
    backends = vc.available_backends()
    rows = [["kernel", *(f'`"{name}"`' for name in backends)], ["---"] * (len(backends) + 1)]
    rows += [
        [f"`{op}`", *("✓" if name in implementing_backends else "" for name in backends)]
        for op, implementing_backends in vc.kernel_table().items()
    ]
    text, count = TABLE.subn("".join(f"| {' | '.join(row)} |\n" for row in rows), page)
    assert count == 1
    return text


@pytest.mark.skipif(sys.platform != "linux", reason="Triton installs only on Linux")
def test_support_table_is_current():
    assert PAGES["frameworks.md"] == update_support_table(PAGES["frameworks.md"]), __doc__


if __name__ == "__main__":
    (ROOT / "docs/frameworks.md").write_text(update_support_table(PAGES["frameworks.md"]))
