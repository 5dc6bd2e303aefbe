"""`memwatch doctor`."""

import click

from memwatch._cli.terminal import make_console, print_table
from memwatch._settings import current_settings
from memwatch._table import TEXT, Cell, Table
from memwatch._text import plural

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


@click.command()
def doctor() -> None:
    """Check that jobs can be watched here, and say how to cure each problem.

    It changes nothing, and exits with status 1 if it finds a problem.
    """
    from memwatch._cli.checks import effective_settings, run_checks

    console = make_console()
    settings = current_settings()
    findings = run_checks(settings)

    checks = [
        (Cell(level, _STYLES[level]), Cell(subject, "bold"), " ".join(text.splitlines()))
        for subject, (level, text) in findings
    ]
    print_table(console, Table([TEXT, TEXT, TEXT], checks))
    values = [(Cell(name, "bold"), value) for name, value in effective_settings(settings).items()]
    print_table(console, Table([TEXT, TEXT], values))
    problems = sum(finding.level == "problem" for _, finding in findings)
    verdict = f"{plural(problems, 'problem')} found." if problems else "No problems found."
    console.print(verdict, style=_STYLES["problem" if problems else "ok"])
    if problems:
        raise SystemExit(1)
