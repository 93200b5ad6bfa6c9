"""Line charts as SVG elements, so that the report needs no script and no plotting package."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement

WIDTH, HEIGHT = 460, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, WIDTH - 18, 54, HEIGHT - 44
_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Line:
    """Lines with the same label share one entry of the legend."""

    label: str
    colour: str
    dashed: bool
    points: Sequence[tuple[float, float]]


class Axis:
    """Maps values onto the pixels from `start` to `end`, between round ticks."""

    def __init__(self, values: Sequence[float], start: int, end: int, log: bool = False) -> None:
        self._start, self._end, self._log = start, end, log
        low, high = min(values, default=1.0), max(values, default=1.0)
        self.ticks = _log_ticks(low, high) if log else _linear_ticks(low, high)

    def pixel(self, value: float) -> float:
        scale = math.log if self._log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(
            self._start + (self._end - self._start) * (scale(value) - low) / (high - low), 1
        )


def chart(title: str, x_label: str, lines: Sequence[Line], *, log_y: bool = False) -> Element:
    points = [point for line in lines for point in line.points]
    x_axis = Axis([0, *(x for x, _ in points)], _LEFT, _RIGHT)
    y_axis = Axis([y for _, y in points], _BOTTOM, _TOP, log_y)
    svg = _canvas(WIDTH, title)
    _text(svg, title, _LEFT, 20, font_size=14, font_weight=600)
    _text(svg, x_label, (_LEFT + _RIGHT) / 2, HEIGHT - 8, text_anchor="middle")
    for tick in x_axis.ticks:
        x = x_axis.pixel(tick)
        _add(svg, "line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, stroke="#e6e8eb")
        _text(svg, _short(tick), x, _BOTTOM + 17, text_anchor="middle")
    for tick in y_axis.ticks:
        y = y_axis.pixel(tick)
        _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke="#e6e8eb")
        _text(svg, _short(tick), _LEFT - 7, y + 4, text_anchor="end")
    for line in lines:
        _stroke(svg, line, [(x_axis.pixel(x), y_axis.pixel(y)) for x, y in line.points])
    x = _LEFT
    for line in {line.label: line for line in lines}.values():
        _stroke(svg, line, [(x, 37), (x + 24, 37)])
        _text(svg, line.label, x + 32, 41)
        x += 50 + 8 * len(line.label)
    if not points:
        _text(svg, "Nothing to show", WIDTH / 2, HEIGHT / 2, text_anchor="middle")
    return svg


def side_by_side(title: str, charts: Sequence[Element]) -> Element:
    svg = _canvas(WIDTH * len(charts), title)
    for index, part in enumerate(charts):
        _add(svg, "g", transform=f"translate({WIDTH * index})").extend(part)
    return svg


def _canvas(width: int, title: str) -> Element:
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    _set(svg, viewBox=f"0 0 {width} {HEIGHT}", width=width, height=HEIGHT, aria_label=title)
    _set(svg, font_family="system-ui, sans-serif", font_size=12, fill="#24292f")
    _add(svg, "rect", width=width, height=HEIGHT, fill="white")
    return svg


def _stroke(svg: Element, line: Line, pixels: Sequence[tuple[float, float]]) -> None:
    points = " ".join(f"{x},{y}" for x, y in pixels)
    path = _add(svg, "polyline", points=points, fill="none", stroke=line.colour, stroke_width=1.5)
    _set(path, stroke_dasharray="5 3" if line.dashed else "none")
    for x, y in pixels:
        _add(svg, "circle", cx=x, cy=y, r=1.8, fill=line.colour)


def _text(svg: Element, text: str, x: float, y: float, **attributes: object) -> None:
    _add(svg, "text", x=x, y=y, **attributes).text = text


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    return _set(SubElement(parent, tag), **attributes)


def _set(element: Element, **attributes: object) -> Element:
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), str(value))
    return element


def _linear_ticks(low: float, high: float) -> list[float]:
    """About six multiples of 1, 2 or 5 times a power of ten that enclose the values."""
    least_step = (high - low or abs(high) or 1.0) / 6
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next((power * digit for digit in (1, 2, 5) if power * digit >= least_step), power * 10)
    first = math.floor(low / step)
    return [step * i for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = 1 + (last - first) // 8
    return [10.0**power for power in range(first, max(last, first + 1) + stride, stride)]


def _short(value: float) -> str:
    for size, prefix in _PREFIXES:
        if size <= abs(value) < 1e3 * size:
            return f"{value / size:g}{prefix}"
    return f"{value:g}"
