from matplotlib.figure import Figure

from rsfast.reporting.drawing import FONT, FigureFolder, house_style


def test_saved_figures_borrow_a_font_and_tell_what_none_has(tmp_path):
    folder, unassigned = FigureFolder(tmp_path), "\u0378"
    with house_style():
        figure = Figure((1, 1))
        # A watch is in matplotlib's STIX fonts, and not in its DejaVu Sans.
        text = figure.text(0, 0, f"Лес \u231a{unassigned}")
        folder.save("names", figure)
    first, borrowed, _ = text.get_fontfamily()
    assert first == FONT != borrowed
    assert folder.lacking_characters == {unassigned}
