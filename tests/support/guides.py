"""The commands in the manual's guides, for tests that follow them."""

import re
import textwrap

from support.machine import CHECKOUT


def blocks(guide, step):
    """The indented blocks of a numbered step."""
    page = (CHECKOUT / "docs/guides" / f"{guide}.md").read_text()
    text = re.search(rf"(?ms)^## {step}\. .*?(?=^## |\Z)", page)[0]
    return [textwrap.dedent(block) for block in re.findall(r"(?m)(?:^    .*\n)+", text)]
