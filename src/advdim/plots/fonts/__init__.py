"""DejaVu Sans, cut down to the letters that most reports need.

To embed a font in a PDF, Matplotlib parses the whole file, once or twice for each figure. The whole of
DejaVu Sans has 6,000 glyphs. This cut has the same outlines and kerning, and was made from Matplotlib's copy:

    fonttools subset DejaVuSans.ttf --unicodes=20-7E,A0-FF,3BB,2026,2192,2212,221A,221E,2605
        --layout-scripts=latn --glyph-names --name-IDs='*' --drop-tables+=MATH,FFTM
        --output-file=DejaVuSans-Latin.ttf
"""

from dataclasses import replace
from pathlib import Path

from matplotlib.font_manager import fontManager

WHOLE, LATIN = "DejaVu Sans", "DejaVu Sans Latin"
FAMILIES = [LATIN, WHOLE]  # a letter that the first lacks comes from the second


def register() -> None:
    """Bold and oblique join the family uncut. Without them, such text would come out regular."""
    cut = str(Path(__file__).with_name("DejaVuSans-Latin.ttf"))
    for face in [face for face in fontManager.ttflist if face.name == WHOLE]:
        regular = Path(face.fname).name == "DejaVuSans.ttf"
        fontManager.ttflist.append(replace(face, name=LATIN, fname=cut if regular else face.fname))
