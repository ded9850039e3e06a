"""Rules on the code's and the manual's shape that the linters do not know."""

import graphlib
import re
from pathlib import Path

import grimp

from rankwatch.sources.proc import HOLDS_MEMORY

CHECKOUT = Path(__file__).resolve().parents[2]


def test_no_import_cycle():
    """Imports inside functions count too; those for annotations alone do not."""
    graph = grimp.build_graph("rankwatch", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # names a cycle, if any
    assert order.index("rankwatch.model.record") < order.index("rankwatch.daemon.engine")


def test_only_the_timeline_sets_a_symptoms_time():
    """`Case.time` is read-only, so the only other way is through the field behind it."""
    modules = (CHECKOUT / "rankwatch/diagnosis").rglob("*.py")
    writers = [file.name for file in modules if re.search(r"\._time\b", file.read_text())]
    assert writers == ["timeline.py"]


def test_links_in_the_manual_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [*CHECKOUT.glob("README*.md"), *CHECKOUT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_only_the_guard_opens_what_holds_a_processes_memory():
    """Those that do so themselves read their own children, or cannot import the guard."""
    names = HOLDS_MEMORY.pattern.rpartition("/")[2].rstrip("$")
    opening = re.compile(rf'\bopen\(\s*f"/proc/{{[^"]*/{names}"')
    modules = (CHECKOUT / "rankwatch").rglob("*.py")
    openers = {file.name for file in modules if opening.search(file.read_text())}
    assert openers <= {"signals.py", "copier.py", "locate.py"}
