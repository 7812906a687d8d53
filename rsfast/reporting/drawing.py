"""The look of all figures, and their three forms: SVG for the page, PDF and PNG for a paper."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text

from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import atomic, read_json, write_json

INK, MUTED, RULE, BLUE, ORANGE = "#1c2530", "#5d6b7a", "#e3e8ee", "#1f63b5", "#d9541e"
COLOURS = BLUE, ORANGE, "#14917a", "#8655c4", "#c99700", "#d1498f", "#4aa8de", "#7a5230", "#6d9a1f", MUTED
MARKERS = "osD^vP"
FONT = "DejaVu Sans"  # it comes with matplotlib
PNG_DPI = 200
WRITTEN = ".written.json"

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "svg.fonttype": "none",  # the browser draws the text, with all the scripts that it knows
    "svg.hashsalt": "rsfast",
    "pdf.fonttype": 42,  # journals refuse Type 3
    "font.sans-serif": [FONT, "Verdana"],
    "font.size": 8,
    "text.color": INK,
    "figure.constrained_layout.use": True,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "lines.linewidth": 1.4,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.4,
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


class FigureFolder:
    """Saves figures, and keeps track of them so that those of an earlier report do not linger."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: list[Path] = []
        self.lacking_characters: set[str] = set()
        self._listing = path / WRITTEN
        self._ours: list[str] = read_json(self._listing) if self._listing.exists() else []

    def save(self, name: str, figure: Figure) -> None:
        self._choose_fonts(figure)
        if new := [each for form in ("pdf", "png") if (each := f"{name}.{form}") not in self._ours]:
            if taken := next((self.path / each for each in new if (self.path / each).exists()), None):
                raise RsfastError(
                    f"{taken} is not as rsfast wrote it, and would be replaced. Choose another --out."
                )
            self._ours += new
            write_json(self._listing, self._ours)
        for form in "pdf", "png":
            self.files.append(self.path / f"{name}.{form}")
            with atomic(self.files[-1]) as scratch:
                scratch.write_bytes(render(figure, form))

    def remove_stale(self) -> None:
        names = [file.name for file in self.files]
        for file in self.path.glob("*"):
            if file.name in self._ours and file.name not in names:
                file.unlink()
        if self._ours:
            write_json(self._listing, names)

    def _choose_fonts(self, figure: Figure) -> None:
        for text in figure.findobj(Text):
            fonts = {each: _font_with(each) for each in text.get_text() if not each.isascii()}
            self.lacking_characters |= {each for each, font in fonts.items() if font is None}
            if others := sorted({font for font in fonts.values() if font and font != FONT}):
                text.set_fontfamily([FONT, *others, "sans-serif"])


@contextmanager
def house_style() -> Iterator[None]:
    """Figures are made and rendered inside this. The caller's own matplotlib settings return after it."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # FigureFolder gathers these, to be told once.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def render(figure: Figure, form: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=form, dpi=PNG_DPI, metadata=_UNDATED[form])
    figure.set_layout_engine("none")  # laying out costs as much as drawing, and once serves every form
    return content.getvalue()


@cache
def _font_with(character: str) -> str | None:
    if get_font(findfont(FONT)).get_char_index(ord(character)):
        return FONT
    upright = (font for font in fontManager.ttflist if font.style == "normal" and font.weight == 400)
    # Last Resort has a box for every character.
    real = (font for font in upright if "Last Resort" not in font.name and Path(font.fname).exists())
    return next((font.name for font in real if get_font(font.fname).get_char_index(ord(character))), None)
