"""Describes the code that asked for memory: its lines, with their text, and its libraries."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile

from memwatch._holders.roots import is_library_file, module_tables
from memwatch._record.findings import Line, Origin
from memwatch._record.profile import Frame, Site
from memwatch._runtime import statements
from memwatch._text import printable
from memwatch._threads import call_with_timeout

_MAX_TEXT_LENGTH = 100
_MAX_CALLS = 40
_DISK_SECONDS = 1


class Origins:
    def __init__(self, lines_of: Callable[[str], list[str]]) -> None:
        self._lines_of = lines_of
        self._sources: dict[str, list[str]] = {}
        self._is_disk_hung = False

    def of_site(self, site: Site | None) -> Origin:
        if site is None:
            return Origin()
        origin = self.of_stack(site.stack)
        return replace(
            origin, phase=site.phase, kind=site.kind, module=printable(site.module)[:300]
        )

    def of_stack(self, stack: tuple[Frame, ...]) -> Origin:
        frames = [frame for frame in stack if frame.file]
        calls = dict.fromkeys(self._dotted_name(f) for f in frames if f.file in self._modules)
        frames = [frame for frame in frames if not frame.is_wrapper]
        own = [frame for frame in frames if is_the_jobs(frame)]
        beneath = [*takewhile(lambda frame: not is_the_jobs(frame), reversed(frames))][::-1]
        outside_torch = [frame for frame in beneath if not frame.is_library]
        outside_the_model = [frame for frame in before_the_model(frames) if is_the_jobs(frame)]
        # From within a model, the line that called it says more than a parent module's does.
        callers = outside_the_model if len(outside_the_model) < len(own) else own[:-1]
        return Origin(
            lines=[*map(self._line_of, own[-1:] + (outside_torch or beneath)[-1:])],
            caller=self._line_of(callers[-1]) if callers else None,
            model_call=printable(outside_the_model[-1].place) if outside_the_model else "",
            calls=list(calls)[-_MAX_CALLS:],
            package=printable(outside_torch[-1].package) if outside_torch else "",
        )

    @cached_property
    def _modules(self) -> dict[str, str]:
        """Their names by their files. A library may be a checkout, or anywhere on the path."""
        pairs = ((table.get("__file__"), table.get("__name__")) for table in module_tables())
        return {file: name for file, name in pairs if type(file) is str and type(name) is str}

    def _dotted_name(self, frame: Frame) -> str:
        """Such as transformers.trainer.evaluation_loop. Python 3.10 has no method's class."""
        return printable(f"{self._modules[frame.file]}.{frame.function.rpartition('.')[2]}")[:200]

    def _line_of(self, frame: Frame) -> Line:
        function = frame.function.rpartition("<locals>.")[2]
        return Line(printable(frame.place), printable(function), self.text_of(frame))

    def text_of(self, frame: Frame) -> str:
        text = statements.text_at([self.source_of(frame)], 1)
        is_long = len(text) > _MAX_TEXT_LENGTH
        return printable(f"{text[: _MAX_TEXT_LENGTH - 1]}…" if is_long else text)

    def source_of(self, frame: Frame) -> str:
        """The line as it is in the file. Not for a report, which others may read."""
        if frame.file not in self._sources and not self._is_disk_hung:
            try:
                read = partial(self._lines_of, frame.file)
                self._sources[frame.file] = call_with_timeout(read, _DISK_SECONDS)
            except TimeoutError:
                self._is_disk_hung = True
        lines = self._sources.get(frame.file, [])
        return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else ""


def is_the_jobs(frame: Frame) -> bool:
    return not (frame.is_library or is_library_file(frame.file))


def before_the_model(stack: Iterable[Frame]) -> list[Frame]:
    """The frames that lead to the outermost module's call, or all if there is none."""
    return [*takewhile(lambda frame: "_call_impl" not in frame.function, stack)]


def passes_through(stack: Iterable[Frame], part_of_file: str) -> bool:
    return any(part_of_file in frame.file for frame in stack)


def module_of(kind: type) -> str:
    """No metaclass's code runs."""
    module = vars(type)["__module__"].__get__(kind)
    return module if type(module) is str else "builtins"


def dotted_name_of(kind: type) -> str:
    """Such as itertools.cycle, or list."""
    module, name = module_of(kind), vars(type)["__name__"].__get__(kind)
    return printable(name if module in ("builtins", "__main__") else f"{module}.{name}")[:200]
