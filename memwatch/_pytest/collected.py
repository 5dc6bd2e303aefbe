"""Names tests, and tells one that has been removed from one that this run has left out."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest


class Collected:
    """A plugin. It sees all that a file holds, before `-k` or a node id narrows that down."""

    def __init__(self, config: pytest.Config) -> None:
        # With no ini file, pytest's rootdir depends on the arguments, even on the baseline's path.
        self._root = config.rootpath if config.inipath else config.invocation_params.dir
        self._config = config
        self._listed: set[str] = set()  # files and classes whose every member is in _members
        self._members: set[str] = set()

    def name_of(self, node: pytest.Item | pytest.Collector) -> str:
        """Its node id, as it would be however pytest was started."""
        _, separator, name = node.nodeid.partition("::")
        if self._config.getoption("loadgroup", False) and node.get_closest_marker("xdist_group"):
            name = name.rpartition("@")[0] or name
        return Path(os.path.relpath(node.path, self._root)).as_posix() + separator + name

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        is_filtered = self._config.getoption("lf", False)  # --last-failed hides members
        if report.passed and not is_filtered and isinstance(collector, pytest.File | pytest.Class):
            self._listed.add(self.name_of(collector))
            self._members.update(map(self.name_of, report.result))
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._members.update(map(self.name_of, session.items))  # which a plugin may have renamed

    def is_removed(self, test: str) -> bool:
        path, bracket, parameters = test.partition("::")[2].partition("[")
        name = test.partition("::")[0]
        if test in self._members:
            return False
        if not os.path.exists(self._root / name):
            return True
        *classes, function = path.split("::")
        for part in (*classes, function + bracket + parameters):
            if name not in self._listed:
                return False
            if (name := f"{name}::{part}") not in self._members:
                return True
        return False
