"""The page of models against datasets."""

from typing import Any

import pandas as pd

from memeray.inference.output import as_text
from memeray.reports.render import render


def matrix_files(cells: list[dict[str, Any]]) -> dict[str, str]:
    """Contents by file name."""
    models, datasets = (list(dict.fromkeys(cell[name] for cell in cells)) for name in ("model", "data"))
    page = render("matrix.html", cells=cells, models=models, datasets=datasets)
    return {"report.html": page, "matrix.csv": pd.DataFrame(cells).map(as_text).to_csv(index=False)}
