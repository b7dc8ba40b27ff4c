"""A grid as two maps, with the highest dose on top."""

from collections.abc import Mapping

from steerline_play.work.grid import Grid, Measured, Point
from steerline_play.work.maps import Cell, Map

_PALE_BELOW = 0.5  # a map of smaller numbers stays pale, since its largest may be mere chance


def effect_map(grid: Grid) -> Map:
    cells = {}
    for point, measured in grid.points.items():
        detail = _detail(point, measured)
        cells[point] = Cell(measured.effect, _short(measured.effect), detail, measured.effect_is_noise)
    return _map(grid, cells)


def cost_map(grid: Grid) -> Map:
    cells = {}
    for point, measured in grid.points.items():
        if measured.cost is not None:
            detail = _detail(point, measured)
            cells[point] = Cell(measured.cost, _short(measured.cost), detail, measured.cost_is_noise)
    return _map(grid, cells)


def point_at(grid: Grid, row: int, column: int) -> Point:
    return Point(grid.layers[column], grid.doses[-1 - row])


def _map(grid: Grid, cells: Mapping[Point, Cell]) -> Map:
    from_the_top = grid.doses[::-1]
    return Map(
        row_title="dose",
        column_title="layer",
        rows=[f"{dose:g}" for dose in from_the_top],
        columns=[str(layer) for layer in grid.layers],
        cells=[[cells.get(Point(layer, dose)) for layer in grid.layers] for dose in from_the_top],
        least_darkest=_PALE_BELOW,
    )


def _short(value: float) -> str:
    """Returns a number in about three characters: .25, 2.5 or 25."""
    size = abs(value)
    if round(size, 2) < 1:
        digits = f"{size:.2f}".removeprefix("0")
    elif round(size, 1) < 10:
        digits = f"{size:.1f}"
    else:
        digits = f"{size:.0f}"
    return f"-{digits}" if round(value, 2) < 0 else digits


def _detail(point: Point, measured: Measured) -> str:
    detail = f"Layer {point.layer}, dose {point.dose:g}: effect {measured.effect:.4f}"
    if measured.low is not None:
        detail += f" (95% interval {measured.low:.2f} to {measured.high:.2f})"
    if measured.effect_is_noise:
        detail += " (within rounding noise)"
    if measured.cost is not None:
        detail += f", cost {measured.cost:.4f}"
    if measured.cost_is_noise:
        detail += " (within rounding noise)"
    return detail
