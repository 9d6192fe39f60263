"""An additional method needs no edit to the stylesheet."""

from opticdisc.orchestrator.templates.rendering import STATIC_DIR, get_line_style


def test_the_stylesheet_has_distinct_line_styles_for_sixteen_methods():
    styles = {get_line_style(number) for number in range(1, 17)}
    stylesheet = (STATIC_DIR / "style.css").read_text()

    assert len(styles) == 16
    assert all(f".{name} {{" in stylesheet for style in styles for name in style.split())
