"""A figure that a notebook shows as a picture."""

from io import BytesIO

from matplotlib.figure import Figure


class Picture(Figure):
    """Jupyter draws a plain `Figure` only once pyplot has been set up, which these plots never use."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := BytesIO(), format="png")
        return file.getvalue()
