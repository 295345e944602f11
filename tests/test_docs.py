import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text(encoding="utf-8")
(EXAMPLE,) = re.findall(r"```python\n(import torch.*?)```", PAGE, re.DOTALL)


def test_recipe_example_learns_its_gaussian():
    namespace = {}
    exec(EXAMPLE, namespace)
    samples = namespace["samples"].detach()
    assert float(samples.mean()) == pytest.approx(3, abs=0.2)
    assert float(samples.std()) == pytest.approx(0.5, abs=0.15)
