"""What the server publishes: the comparison of all its runs, and any one of them."""

from collections.abc import Mapping
from typing import Any

from nbmonitor.redaction import without_home
from nbmonitor.schema import Schema
from nbmonitor.server.catalog import Catalog, Place
from nbmonitor.server.sweep import Sweep, points_for_each
from nbmonitor.view import wire
from nbmonitor.view.comparison_frames import index_of, pack_runs
from nbmonitor.view.follow import FilePublisher
from nbmonitor.view.overlay import pack_detail
from nbmonitor.view.publisher import Message, Outbox
from nbmonitor.view.queries import answer
from nbmonitor.view.results import joint_schema, results_of

# Of reading between two messages. The first comes sooner, so that there is something to see.
_FIRST_SECONDS, _READING_SECONDS = 0.3, 0.8
_MAX_PROBLEMS = 50

Reply = tuple[dict[str, Any], list[bytes]]


class ComparisonPublisher(Outbox):
    """The frame "index", and one for each run. js/src/live-comparison.ts reads them."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__({"path": without_home(catalog.root)})
        self._sweep = Sweep(catalog)
        self._schema: Schema = {}
        self._outlines: object = None

    @property
    def is_behind(self) -> bool:
        """Whether there would be more news at once."""
        return self._sweep.unread > 0

    def news(self) -> list[Message]:
        sweep = self._sweep
        changed = sweep.catch_up(_READING_SECONDS if self.frames else _FIRST_SECONDS)
        runs, problems, frames = sweep.runs, sweep.problems, {}
        outlines = [(key, run.reader.name, run.outline) for key, run in runs.items()]
        if outlines != self._outlines:
            self._outlines, known, self._schema = (
                outlines,
                self._schema,
                joint_schema(runs.values()),
            )
            # Which value is a run's best depends on what the series is taken to be.
            if any(self._schema.get(name, info) != info for name, info in known.items()):
                changed = set(runs)
            names = [run.reader.name for run in runs.values()]
            results = results_of(list(runs.values()), names, self._schema)
            index = index_of(dict(zip(runs, results, strict=True)), self._schema)
            frames["index"] = wire.pack(index)
            for name in self.frames.keys() - {"index", *(f"run {key}" for key in runs)}:
                self._withdraw(name)
        frames |= pack_runs({key: run for key, run in runs.items() if key in changed}, self._schema)
        self._about |= {"unread": sweep.unread, "problems": problems[:_MAX_PROBLEMS]}
        self._about["problemCount"] = len(problems)
        return self._post(frames) or [self.pulse()]

    def reply(self, question: Mapping[str, Any]) -> Reply:
        """A page of one run's download, or its part of a zoom, `among` so many runs."""
        try:
            query = question["query"]
            reader = self._sweep.runs[query["run"]].reader
            if query.get("about") == "page":
                return {"id": question["id"]}, [answer(reader, query)]
            budget = points_for_each(int(query["among"]))
            wanted = list(dict.fromkeys(query["names"])), int(query["first"]), int(query["last"])
            return {"id": question["id"]}, [pack_detail(reader, *wanted, budget)]
        except Exception as error:
            return {"id": question.get("id"), "error": without_home(str(error))}, []


class RunPublisher:
    """The run at one place, which is read when it is first asked for."""

    is_behind = False

    def __init__(self, catalog: Catalog, place_id: str) -> None:
        self._catalog, self._id = catalog, place_id
        self._place: Place | None = None
        self._publisher: FilePublisher | None = None

    def news(self) -> list[Message]:
        publisher = self._current()
        return publisher.news() or [publisher.pulse()]

    def whole_state(self) -> list[Message]:
        return self._current().whole_state()

    def reply(self, question: Mapping[str, Any]) -> Reply:
        return self._current().reply(question)

    def _current(self) -> FilePublisher:
        """A `SummaryWriter`'s lone file turns into a folder of logs when another file joins it."""
        place = self._catalog.places().get(self._id, self._place)
        if place is None:
            raise LookupError("There is no such run.")
        if self._publisher is None or place != self._place:
            self._publisher, self._place = FilePublisher(self._catalog.open(place)), place
        return self._publisher
