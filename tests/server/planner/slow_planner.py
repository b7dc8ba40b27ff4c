"""What the planner must give, worked out one token at a time with dicts and recursion. It shares no code with it.

A row here is its own description, so two rows are shared exactly when they are equal.
"""

from collections import Counter
from typing import NamedTuple

EMBEDDING = -1
NEVER = -1


class Cached(NamedTuple):
    """A token that the pool holds."""

    slots: tuple[int, ...]  # of the tokens before it, and then its own


class Row(NamedTuple):
    token: int
    position: int
    parent: "Row | Cached | None"
    fork_layer: int
    source: "Row | Cached | None"
    effects: tuple  # of the edits that act on it


class Stage(NamedTuple):
    fork_layer: int
    first_position: int
    edits: list


class SlowPlan:
    def __init__(self, items, prefixes, layers):
        self.last_output = {}  # by row, for those whose output is used
        self.last_kv = {}  # by row, for those whose keys and values are used
        self.reads = []  # by item, readout, case, site and token
        self.versions = []  # by item: for each version, its fork layer and its rows
        self._layers = layers
        self._all_cases = [case for item in items for case in item.cases]
        pairs = list(zip(items, prefixes, strict=True))
        decoded = Counter(decoded_token(item, prefix) for item, prefix in pairs)
        for item, prefix in pairs:
            is_unshared = item.is_decode_step and decoded[decoded_token(item, prefix)] == 1
            self._add(item, prefix, is_unshared)

    def _add(self, item, prefix, is_unshared):
        if is_unshared:
            cases = [CaseRows(item, prefix, stages=[], unforked_edits=item.cases[0])]
        else:
            cases = [CaseRows(item, prefix, self._stages(item, prefix, case)) for case in item.cases]

        self.reads.append([[self._read(item, readout, case) for case in cases] for readout in item.readouts])

        texts = [item.tokens[: position + 1] for position in range(len(prefix.steered), item.read_span.stop)]
        first = cases[0]
        stages = first.stages if len(cases) == 1 else []
        versions = [(EMBEDDING, [first.row(text, 0) for text in texts])]
        for count, stage in enumerate(stages, 1):
            versions.append((stage.fork_layer, [first.row(text, count) for text in texts]))
        self.versions.append(versions)

        if len(cases) == 1:  # the cache may store every token, at every layer that the item passes
            for layer in range(item.last_layer(self._layers) + 1):
                for text in texts:
                    self._use_kv(first.row_after(text, layer - 1), layer)

    def _stages(self, item, prefix, case):
        stages = []
        for layer in sorted({edit.site.fork_layer for edit in case}):
            edits = [edit for edit in case if edit.site.fork_layer == layer]
            first_covered = min(first_position(edit, item) for edit in edits)
            first = max(first_covered, len(prefix.steered))
            if not stages or first < stages[-1].first_position or self._parts_ways(case, layer):
                stages.append(Stage(layer, first, edits))
            else:
                stages[-1].edits.extend(edits)
        token_count = len(item.tokens) + max(map(len, item.continuations), default=0)
        return [stage for stage in stages if stage.first_position < token_count]

    def _parts_ways(self, case, layer):
        """Says whether another case has this one's groups of edits below the layer, but not its group at the layer."""
        groups = groups_of(case)
        count = sum(fork_layer < layer for fork_layer, _ in groups)
        for other in map(groups_of, self._all_cases):
            if other[:count] == groups[:count] and other[: count + 1] != groups[: count + 1]:
                return True
        return False

    def _read(self, item, readout, case):
        texts = [item.tokens[: position + 1] for position in readout.positions_read]
        for continuation in readout.continuations:
            texts += [item.tokens + continuation[:length] for length in range(len(continuation) + 1)]
        by_site = []
        for site in readout.sites_read(self._layers):
            rows = []
            for text in texts:
                row = case.row_after(text, site.fork_layer)
                if isinstance(row, Cached):
                    row = Row(text[-1], len(text) - 1, parent=None, fork_layer=site.layer, source=row, effects=())
                self._use_output(row, site.layer)
                rows.append(row)
            by_site.append(rows)
        return by_site

    def _use_output(self, row, layer):
        if not isinstance(row, Row) or self.last_output.get(row, NEVER) >= layer:
            return
        self.last_output[row] = layer
        self._use_kv(row, layer)
        if layer >= row.fork_layer:
            self._use_output(row.source, row.fork_layer)

    def _use_kv(self, row, layer):
        if not isinstance(row, Row) or self.last_kv.get(row, NEVER) >= layer:
            return
        self.last_kv[row] = layer
        self._use_kv(row.parent, layer)
        self._use_output(row, layer - 1)


class CaseRows:
    """One item's rows under one case. A token is named by its text: the tokens up to and including it."""

    def __init__(self, item, prefix, stages, unforked_edits=()):
        self.stages = stages
        self._item = item
        self._steered = tuple(prefix.steered.tolist())
        self._base = tuple(prefix.base.tolist())
        self._unforked_edits = unforked_edits

    def row_after(self, text, layer):
        """Returns what stands for the token once this layer has finished."""
        return self.row(text, sum(stage.fork_layer <= layer for stage in self.stages))

    def row(self, text, stage_count):
        """Returns what stands for the token once so many stages have forked."""
        position = len(text) - 1
        if stage_count == 0:
            return self._unsteered(text)
        stage = self.stages[stage_count - 1]
        source = self.row(text, stage_count - 1)
        if position < stage.first_position:
            return source
        if position > len(self._steered):
            parent = self.row(text[:-1], stage_count)
        else:
            parent = Cached(self._steered) if self._steered else None
        return Row(text[-1], position, parent, stage.fork_layer, source, self._effects(stage.edits, position))

    def _unsteered(self, text):
        if not text:
            return None
        if len(text) <= len(self._base):
            return Cached(self._base[: len(text)])
        position = len(text) - 1
        effects = self._effects(self._unforked_edits, position)
        return Row(text[-1], position, self._unsteered(text[:-1]), EMBEDDING, source=None, effects=effects)

    def _effects(self, edits, position):
        return tuple(edit.effect for edit in edits if covers(edit, position, self._item.prompt_length))


def covers(edit, position, prompt_length):
    if position >= prompt_length:
        return edit.positions.after_prompt
    return any(position in covered for covered in edit.positions.ranges(prompt_length))


def first_position(edit, item):
    length = item.prompt_length
    return next((position for position in range(length) if covers(edit, position, length)), length)


def groups_of(case):
    """Returns each fork layer of the case, with what its edits there do and where."""
    layers = sorted({edit.site.fork_layer for edit in case})
    return [
        (layer, [(edit.effect, edit.positions) for edit in case if edit.site.fork_layer == layer]) for layer in layers
    ]


def decoded_token(item, prefix):
    if not item.is_decode_step:
        return None
    return tuple(prefix.steered.tolist()), item.tokens[-1]
