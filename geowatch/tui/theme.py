"""The colour themes. Every colour's meaning also has a word or a symbol, so `NO_COLOR` loses nothing."""

from collections.abc import Mapping, Sequence

from rich.style import Style
from textual.color import Color
from textual.theme import BUILTIN_THEMES, Theme

HEAT_STEPS = 8
FADE_STEPS = 12

_ATTRIBUTES = {name: Style.parse(name) for name in ("bold", "reverse", "strike", "underline")}


class Palette:
    """Turns a span's style names into a Rich style. `bad` colours the text, and `on_bad` the background."""

    def __init__(self, theme: Theme, styles: Mapping[str, Style], *, coloured: bool) -> None:
        self.theme = theme
        self.coloured = coloured
        self._named = {**_ATTRIBUTES, **styles}
        self._mixed: dict[str, Style] = {}

    def style(self, style: str) -> Style:
        if style not in self._mixed:
            known = [self._named[name] for name in style.split() if name in self._named]
            self._mixed[style] = sum(known, Style())
        return self._mixed[style]


def _coloured(name: str, heat: Sequence[str], **colours: str) -> Palette:
    colours |= {f"heat{step}": colour for step, colour in enumerate(heat)}
    ground = Color.parse(colours["ground"])
    colours |= {f"edge{step}": Color.parse(colour).blend(ground, 0.4).hex for step, colour in enumerate(heat)}
    signals = ("accent", "calm", "good", "warn", "bad")
    colours |= {
        f"{style}{fade}": Color.parse(colours[style]).blend(ground, 0.65 * fade / FADE_STEPS).hex
        for style in signals
        for fade in range(FADE_STEPS)
    }
    styles = {style: Style(color=colour) for style, colour in colours.items()}
    styles |= {f"on_{style}": Style(bgcolor=colour) for style, colour in colours.items()}
    styles |= {"cursor": styles["on_selected"] + Style(bold=True), "resting": styles["on_raised"]}
    theme = Theme(
        name=f"geowatch-{name}",
        dark=name == "dark",
        primary=colours["accent"],
        warning=colours["warn"],
        error=colours["bad"],
        success=colours["good"],
        foreground=colours["text"],
        background=colours["ground"],
        surface=colours["raised"],
        panel=colours["selected"],
        variables={"border-blurred": colours["faint"], "border": colours["accent"]},
    )
    return Palette(theme, styles, coloured=True)


DARK = _coloured(
    "dark",
    ["#232c4b", "#2f3f75", "#4b4a9c", "#7d4fa8", "#b5539c", "#e8647c", "#fb9160", "#fdd26e"],
    ground="#11131c",
    raised="#1d2131",
    selected="#2e3760",
    text="#d5daf0",
    muted="#8890b3",
    faint="#3a4160",
    accent="#a99cff",
    calm="#5fb0f0",
    good="#6fd79b",
    warn="#f2c063",
    bad="#ff7085",
)
LIGHT = _coloured(
    "light",
    ["#e6e8f2", "#f5e6b8", "#f9cf85", "#f7a95e", "#ef7b4d", "#d94a4e", "#ab2a5c", "#6d1a63"],
    ground="#fbfbfd",
    raised="#eceef6",
    selected="#d9dcf7",
    text="#22263a",
    muted="#5c6382",
    faint="#bcc1d6",
    accent="#5640c9",
    calm="#1a68b3",
    good="#13733f",
    warn="#8f5a00",
    bad="#bf1f3f",
)
PLAIN = Palette(
    BUILTIN_THEMES["ansi-dark"],
    {"cursor": Style(reverse=True), "bad": Style(bold=True), "faint": Style(dim=True)},
    coloured=False,
)
THEMES = {"dark": DARK, "light": LIGHT}
