"""Gives each column its role: the one that the user named, else the one that is safe to assume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tf_ps.data.formats.list_syntax import ListSyntax
from tf_ps.data.formats.names import Header, plain
from tf_ps.data.layout import Column, listing
from tf_ps.data.progress import quote

LABEL_NAMES = ("label", "click", "clicked", "is_click", "is_clicked", "clk", "target", "y")


@dataclass(frozen=True)
class Found:
    """What a sample shows of a column: its likely role, and its values in each row."""

    name: str
    role: str
    rows: Sequence[Sequence[str]]
    multi_value: bool = False
    width: int | None = None
    form: str | None = None
    syntax: ListSyntax | None = None  # unless it is just the layout's separator

    def as_column(self) -> Column:
        column = self._as_column()
        if not column.multi_value or self.syntax is None or self.syntax.doubt:
            return column
        return replace(column, separator=self.syntax.separator, brackets=self.syntax.brackets)

    def _as_column(self) -> Column:
        if self.role == "slot":
            return Column(self.name, multi_value=self.multi_value, form=self.form)
        if self.role != "numeric":
            return Column(self.name, self.role)
        widths = {self.width} if self.width else {len(row) for row in self.rows if row} or {1}
        if len(widths) > 1:
            return Column(self.name, "floats", multi_value=self.multi_value)
        return Column(self.name, "dense", widths.pop(), self.multi_value)


def assign_roles(
    found: Sequence[Found], named: Mapping[str, Sequence[str]], file: str
) -> list[Found]:
    """`named` maps "label", "weight", "id", "slot", "numeric" and "ignored" to column names."""
    header = Header([column.name for column in found], file)
    roles: dict[int, str] = {}
    for role, names in named.items():
        for name in names:
            if (other := roles.setdefault(header.position(name), role)) != role:
                raise ValueError(f"Column {quote(name)} is named both as {other} and as {role}.")

    if not named["label"] and not any(column.role == "label" for column in found):
        free = [i for i in range(len(found)) if i not in roles]
        candidates = [i for i in free if plain(found[i].name) in LABEL_NAMES]
        if len(candidates) > 1:
            raise ValueError(
                f"{file}: any of {listing([found[i].name for i in candidates])} could be the "
                "label. Name it with --label, and the others with --ignore if they give it away."
            )
        roles |= dict.fromkeys(candidates, "label")

    def role_of(position: int, column: Found) -> str:
        displaced = column.role in ("label", "weight", "id") and named[column.role]
        return roles.get(position, "ignored" if displaced else column.role)

    return [replace(column, role=role_of(i, column)) for i, column in enumerate(found)]
