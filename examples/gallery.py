"""Write the gallery's pages and pictures into docs/gallery, by running its examples."""

import ast
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

EXAMPLES = Path(__file__).resolve().parent
GALLERY = EXAMPLES.parent / "docs" / "gallery"
NAMES = ["eeg", "connectomes", "shapes", "loop_closure", "duplicates"]

PAGE = """\
<!-- Written by examples/gallery.py from examples/{name}.py. -->
# {title}

{text}

![{title}]({name}.png)

`python examples/{name}.py` draws this, and prints:

```text
{printed}```

<!-- fmt: off -->
```python
--8<-- "examples/{name}.py:{first_line}"
```
"""


def write_page(name, folder):
    """An example's docstring gives the title and the text."""
    script = EXAMPLES / f"{name}.py"
    module = ast.parse(script.read_text("utf-8"))
    title, text = ast.get_docstring(module).split("\n\n", 1)
    with tempfile.TemporaryDirectory() as scratch:
        printed = subprocess.check_output([sys.executable, script], cwd=scratch, text=True)
        with Image.open(f"{scratch}/output/{name}.png") as picture:
            small = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    small.save(folder / f"{name}.png", optimize=True)
    page = PAGE.format(
        name=name, title=title, text=text, printed=printed, first_line=module.body[1].lineno
    )
    (folder / f"{name}.md").write_text(page, "utf-8")


if __name__ == "__main__":
    for name in NAMES:
        write_page(name, GALLERY)
