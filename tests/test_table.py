"""The one model of a table."""

from rich.cells import cell_len

from memwatch._table import TEXT, Cell, Column, Table, size_table


def test_wide_characters_and_accents_line_up():
    names = "train.py", "学習.py", "cafe\u0301.py", "🔥.py"
    lines = Table([TEXT, TEXT], [(name, "end") for name in names]).lines()
    assert {cell_len(line) for line in lines} == {len("train.py  end")}


def test_a_users_text_stays_text():
    table = Table([Column("<u>")], [[Cell("<b>\x1b[2J\n", style='"><i>')]])
    assert table.lines() == ["<u>", r"<b>\x1b[2J\n"]
    assert [tag for tag in ("<u>", "<b>", "<i>", "\x1b") if tag in table.html()] == []
    assert r"&lt;b&gt;\x1b[2J\n" in table.html()


def test_the_widest_size_moves_every_row():
    rows = [("a", 1023 << 20), ("b", -1)]
    assert size_table(rows, signed=True).lines() == ["+1023.00 MiB  a", "        -1 B  b"]


def test_a_long_cell_is_cut_or_pushes_only_its_own_row():
    rows = [("学習学習", "x"), ("a", "y")]
    assert Table([Column(max_width=4), TEXT], rows).lines() == ["学…   x", "a     y"]
    assert Table([Column(pad_limit=4), TEXT], rows).lines() == ["学習学習  x", "a     y"]


def test_an_optional_column_is_left_out_when_it_is_empty():
    columns = Column("name"), Column("note", is_optional=True)
    assert Table(columns, [("a", "")]).lines() == ["name", "a"]
    assert Table(columns, [("a", "b")]).lines() == ["name  note", "a     b"]
