"""Printing through rich. Everything goes in as `Text`, so that outside text is never taken for markup."""

import os
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from hwdetect.text import printable

PROSE_WIDTH = 80
Part = str | Text | tuple[str, str]  # A tuple is text and its style.


def line(*parts: Part) -> Text:
    text = Text()
    for part in parts:
        if isinstance(part, Text):
            text.append(part)
        else:
            text.append(*((printable(part),) if isinstance(part, str) else (printable(part[0]), part[1])))
    return text


class Terminal:
    def __init__(self) -> None:
        self._console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto", highlight=False)

    def show(self, renderable: RenderableType, width: int | None = None) -> None:
        """Without the padding that rich leaves at the ends of lines."""
        with self._console.capture() as captured:
            options = self._console.options.update_width(width or self._console.width)
            for segments in self._console.render_lines(renderable, options, pad=False):
                text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                text.rstrip()
                self._console.print(text, soft_wrap=True)
        print(captured.get(), end="")

    def prose(self, *parts: Part) -> None:
        self.show(line(*parts), min(self._console.width, PROSE_WIDTH))

    def rows(self, rows: Iterable[tuple[Part, Part]]) -> None:
        """Labels on the left and wrapped text on the right."""
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True, style="bold")
        grid.add_column(overflow="fold")
        for label, text in rows:
            grid.add_row(line(label), line(text))
        self.show(grid, min(self._console.width, PROSE_WIDTH))

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[Part]], gap: int = 2, wrap: bool = True) -> None:
        table = Table(box=None, padding=(0, gap, 0, 0), header_style="bold")
        for header in headers:
            table.add_column(line(header), overflow="fold")
        for row in rows:
            table.add_row(*map(line, row))
        self.show(table, None if wrap else 10_000)
