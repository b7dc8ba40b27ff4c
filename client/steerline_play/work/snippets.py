"""Writing recipes as Python and as commands. Users' text stays text in both, and nothing in them acts on a terminal."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import steerline as sl
from steerline_play.work.folder import Folder, own_path
from steerline_play.work.model import ModelLocation
from steerline_play.work.recipes import Call, Recipe, Row, row_of

_INDENT = "    "
_WIDEST_LIST = 90  # characters, past which a list has a line for each member
_SINGULAR_FLAGS = {"steers": "--steer", "monitors": "--monitor"}


class Snippets(NamedTuple):
    python: str
    command: str


def snippets_of(recipes: Sequence[Recipe], location: ModelLocation, folder: Folder) -> Snippets:
    """Returns code to run in `folder`, where it saves the vectors that the code loads."""
    return Snippets(_Python(location, folder).script(recipes), _Shell(location, folder).script(recipes))


def snippets_to_open(path: str, contrast: str | None = None) -> Snippets:
    """Returns the code that prints a stored result."""
    keyword = f", contrast={contrast!r}" if contrast else ""
    flag = f"--contrast {contrast} " if contrast else ""
    return Snippets(
        python=f"import steerline as sl\n\nprint(sl.overview({path!r}{keyword}))\n",
        command=f"steerline show {flag}-- {_quoted(path)}\n",
    )


@dataclass(frozen=True)
class _Python:
    location: ModelLocation
    folder: Folder

    def script(self, recipes: Sequence[Recipe]) -> str:
        bodies = ["\n".join(_indented(self._lines(recipe))) for recipe in recipes]
        return f"import steerline as sl\n\nwith {self._opening()} as model:\n" + "\n\n".join(bodies) + "\n"

    def _opening(self) -> str:
        if self.location.model:
            options = [f"{name}={value!r}" for name, value in self.location.options.items()]
            return f"sl.launch({', '.join([repr(self.location.model), *options])})"
        servers = list(self.location.servers)
        return f"sl.connect({servers[0]!r})" if len(servers) == 1 else f"sl.connect({servers!r})"

    def _lines(self, recipe: Recipe) -> list[str]:
        arguments = [self._expression(argument) for argument in recipe.call.arguments]
        arguments += [f"{name}={self._expression(value)}" for name, value in recipe.call.keywords.items()]
        call = _one_to_a_line(f"result = model.{recipe.call.method}(", arguments, ")")
        return [f"# {recipe.title}", *call.split("\n"), *recipe.printing.split("\n")]

    def _expression(self, value: object) -> str:
        match value:
            case sl.Vectors():
                return f"sl.Vectors.load({str(self.folder.keep(value))!r})"
            case sl.Steer():
                return _constructed("Steer", value.to_dict())
            case sl.Monitor():
                return _constructed("Monitor", _monitor_fields(value))
            case sl.Trait():
                return f"sl.Trait({value.description!r})"
            case sl.Prompt():
                return _constructed("Prompt", _prompt_fields(value))
            case [int() | float(), *_]:
                return repr(value)
            case list():
                members = [self._expression(member) for member in value]
                on_one_line = f"[{', '.join(members)}]"
                fits = len(on_one_line) <= _WIDEST_LIST or len(members) == 1
                return on_one_line if fits else _one_to_a_line("[", members, "]")
        return repr(value)


@dataclass(frozen=True)
class _Shell:
    location: ModelLocation
    folder: Folder

    def script(self, recipes: Sequence[Recipe]) -> str:
        return "\n\n".join("\n".join(self._lines(recipe)) for recipe in recipes) + "\n"

    def _lines(self, recipe: Recipe) -> list[str]:
        start = " ".join(map(_quoted, ["steerline", *recipe.command]))
        flags = [*self._model_flags(), *self._flags(recipe.call)]
        out = own_path(recipe.call.method, identity=repr([start, flags, recipe.rows]))
        if recipe.needs_out == "vectors":
            out = out.with_suffix(".safetensors")
        if recipe.needs_out:
            flags.append(_flag("--out", str(out)))
        command = " \\\n  ".join([start, *flags])
        lines = [f"# {recipe.title}"]
        if recipe.rows:  # no row can end the document, since each is one line that starts with a brace
            lines += [f"{command} <<'ROWS'", *map(_json, recipe.rows), "ROWS"]
        else:
            lines.append(command)
        if recipe.needs_out == "folder":
            lines.append(shlex.join(["steerline", "show", str(out), *recipe.show]))
        return lines

    def _model_flags(self) -> list[str]:
        if self.location.model:
            settings = {"model": self.location.model, **self.location.options}
            return [_flag(f"--{name}", value) for name, value in settings.items()]
        return [_flag("--server", address) for address in self.location.servers]

    def _flags(self, call: Call) -> list[str]:
        flags = []
        for name, value in call.keywords.items():
            flag = _SINGULAR_FLAGS.get(name, "--" + name.replace("_", "-"))
            match name:
                case "steers":
                    flags += [_flag(flag, _json(steer.to_dict())) for steer in value]
                case "monitors":
                    flags += [_flag(flag, _json(_monitor_fields(monitor))) for monitor in value]
                case "vectors":
                    flags += [_flag(flag, str(self.folder.keep(vectors))) for vectors in value]
                case "labels":  # whose values are in the rows
                    flags += [_flag("--keep", column) for column in value]
                case _ if value is True:
                    flags.append(flag)
                case _ if isinstance(value, list):
                    flags.append(_flag(flag, ",".join(map(str, value))))
                case _:
                    flags.append(_flag(flag, str(value)))
        return flags


def _prompt_fields(prompt: sl.Prompt) -> Row:
    fields = {name: value for name, value in row_of(prompt).items() if name not in prompt.spans}
    if prompt.spans:
        fields["spans"] = dict(prompt.spans)
    return fields


def _monitor_fields(monitor: sl.Monitor) -> dict[str, object]:
    return {"vector": monitor.vector, "layer": monitor.layer, "site": monitor.site}


def _constructed(name: str, fields: Mapping[str, object]) -> str:
    keywords = ", ".join(f"{field}={value!r}" for field, value in fields.items())
    return f"sl.{name}({keywords})"


def _one_to_a_line(opening: str, members: Sequence[str], closing: str) -> str:
    lines = []
    for member in members:  # which may have several lines itself
        lines += f"{member},".split("\n")
    return "\n".join([opening, *_indented(lines), closing])


def _indented(lines: Sequence[str]) -> list[str]:
    return [_INDENT + line for line in lines]


def _json(value: object) -> str:
    """Returns JSON in which any script is readable, and every character that does not print is an escape."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else _json_escape(character) for character in text)


def _json_escape(character: str) -> str:
    return json.dumps(character).strip('"')


def _flag(name: str, value: str) -> str:
    """Joins the two by `=` where the value could be taken for a flag."""
    between = "=" if value.startswith("-") else " "
    return f"{name}{between}{_quoted(value)}"


def _quoted(word: str) -> str:
    """Quotes a word for a shell. One with a character that does not print is spelled in bytes, for bash and zsh."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape"))
    return f"$'{spelled}'"
