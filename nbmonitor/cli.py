"""The `nbmonitor` command: describe, export, draw, serve and import runs, without torch."""

import argparse
import contextlib
import csv
import fnmatch
import io
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TextIO, get_args

import numpy as np

from nbmonitor._version import __version__
from nbmonitor.comparison import compare
from nbmonitor.errors import NbmonitorError, unknown_name
from nbmonitor.goal import Goal
from nbmonitor.json_values import to_json
from nbmonitor.records import NO_EPOCH
from nbmonitor.run import Run
from nbmonitor.run_sources import SeveralRunsError, open_reader
from nbmonitor.schema import KINDS, STATISTICS, Direction, Kind
from nbmonitor.store.exports import STANDARD_OUTPUT, destination, exporting
from nbmonitor.store.reader import RunReader
from nbmonitor.text import is_folder_file, printable, run_name, spreadsheet_text
from nbmonitor.tfevents.names import is_event_file
from nbmonitor.view.standings import Request

Row = Sequence[str | float | None]

_SERIES_COLUMNS = ("name", "step", "time", "epoch", "value")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROWS_AT_ONCE = 10_000
_INCIDENTS_SHOWN = 10
_RUN = "a run file, a log folder or an event file"
# As a shell reports a program that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The result is 0, or 1 for an error; bad usage exits with 2."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if options.command is _export and not any(word.startswith("-") for word in rest):
        # argparse takes no more names once it has met an option.
        options.names += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again as it exits, and would report the pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (NbmonitorError, OSError, KeyError, ValueError) as error:
        print(f"nbmonitor: {printable(_explain(error))}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error.args[0] if isinstance(error, KeyError) else error)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbmonitor", description="Read recorded training runs.")
    parser.add_argument("--version", action="version", version=f"nbmonitor {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    info = commands.add_parser("info", help="describe a run")
    info.add_argument("run", help=_RUN)
    info.add_argument("--json", action="store_true", help="print one JSON object")
    info.set_defaults(command=_info)

    export = commands.add_parser(
        "export", help="write series, statistics or layer norms as a table"
    )
    export.add_argument("run", help=_RUN)
    export.add_argument("names", nargs="*", help="names or glob patterns (default: all)")
    instead = export.add_mutually_exclusive_group()
    instead.add_argument(
        "--layers", action="store_true", help="export each parameter's gradient norm at every step"
    )
    instead.add_argument(
        "--kind",
        choices=KINDS,
        metavar="KIND",
        help=f"export statistics of these tensors instead of series: {', '.join(KINDS)}",
    )
    export.add_argument(
        "--format", choices=("csv", "jsonl"), help="default: by the output's suffix, or csv"
    )
    export.add_argument("--superseded", action="store_true", help="the rows that were set aside")
    export.add_argument(
        "-o", "--output", default="-", help="a file or a folder/ (default: -, standard output)"
    )
    export.set_defaults(command=_export)

    html = commands.add_parser("html", help="write a run's dashboard, or a comparison, as a page")
    html.add_argument("runs", nargs="+", metavar="run", help="run files, folders or glob patterns")
    _add_comparing(html)
    html.add_argument(
        "-o",
        "--output",
        help="a file, a folder/, or - for standard output "
        "(default: RUN.html beside it, or comparison.html)",
    )
    html.set_defaults(command=_html)

    serve = commands.add_parser("serve", help="show runs live in a browser")
    serve.add_argument("path", help="a run file, TensorBoard's logs, or a folder of runs")
    serve.add_argument("--port", type=int, default=6116, help="0 picks a free one (default: 6116)")
    serve.add_argument("--host", default="127.0.0.1", help="where to listen (default: 127.0.0.1)")
    serve.add_argument("--no-browser", action="store_true", help="only print the address")
    _add_comparing(serve)
    serve.set_defaults(command=_serve)

    convert = commands.add_parser("import", help="convert TensorBoard's logs to a run file")
    convert.add_argument("logs", metavar="folder", help="a log folder or an event file")
    convert.add_argument(
        "-o", "--output", help="a file or a folder/ (default: FOLDER.h5 beside it)"
    )
    convert.set_defaults(command=_import)
    return parser


def _add_comparing(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--goal",
        metavar="SERIES[:min|:max]",
        type=_goal,
        help="rank compared runs by this series (default: their own goal, or the validation loss)",
    )
    command.add_argument(
        "--group-by",
        metavar="KEY",
        action="append",
        default=[],
        help="group compared runs by a config key; repeat it for several",
    )


def _goal(text: str) -> Goal:
    if not text:
        raise argparse.ArgumentTypeError("name a series, such as validation/f1")
    for direction in get_args(Direction):
        if text.endswith(f":{direction}"):
            return Goal(text.removesuffix(f":{direction}"), direction)
    return Goal(text)


def _info(options: argparse.Namespace) -> None:
    reader = open_reader(options.run)
    run = Run(reader)
    if options.json:
        summary = {
            "path": run.path,
            "status": run.status,
            **run.info,
            "resumes": reader.resumes(),
            "series": run.names,
            "media": reader.media_names(),
            "tensors": {kind: run.tensor_names(kind) for kind in KINDS},
            "findings": run.findings,
            "incidents": [{"step": each.step, **each.to_entry().data} for each in run.incidents],
            "gaps": run.gaps,
        }
        print(json.dumps({key: to_json(value) for key, value in summary.items()}, indent=2))
        return
    sections = {
        "Run": _facts(run, reader),
        "Config": (run.info.get("config") or {}).items(),
        "Series": ((name, _latest_point(reader, name)) for name in run.names),
        "Media": _media_lines(reader),
        "Tensors": (
            (kind, f"{len(names):,} (samples: {len(reader.tensor_steps(kind)):,})")
            for kind in KINDS
            if (names := run.tensor_names(kind))
        ),
        "Findings": ((f"{f.severity} at step {f.step:,}", f.message) for f in run.findings),
        "Incidents": _incident_lines(run),
        "Gaps": ((f"{g.get('what')} from step {g['step']:,}", g.get("reason")) for g in run.gaps),
    }
    for title, pairs in sections.items():
        if rows := [(printable(key), printable(value)) for key, value in pairs]:
            width = min(max(len(key) for key, _ in rows), 48)
            print(title, *(f"  {key:<{width}}  {value}" for key, value in rows), sep="\n")


def _facts(run: Run, reader: RunReader) -> Iterator[tuple[str, object]]:
    info = run.info
    yield "path", run.path
    yield "status", f"{run.status} ({info['error']})" if info["error"] else run.status
    yield "steps", f"{info['last_step']:,}"
    if model := info["model"]:
        count = sum(parameter.get("count") or 0 for parameter in model.get("parameters", ()))
        yield "model", f"{model.get('class')}, {count:,} parameters"
    if info["sessions"] and (started := info["sessions"][0].get("started")):
        yield "started", f"{datetime.fromtimestamp(started).astimezone():%Y-%m-%d %H:%M:%S %Z}"
        for time in reader.clock(first=info["last_step"]).times[:1]:
            yield "last step", f"{timedelta(seconds=round(time - started))} later"
    if len(info["sessions"]) > 1:
        yield "sessions", len(info["sessions"])
    if resumes := reader.resumes():
        yield "resumed after", ", ".join(f"step {step:,}" for step in resumes)
    yield from ((key, info[key]) for key in ("host", "torch", "run_id") if key in info)


def _incident_lines(run: Run) -> Iterator[tuple[str, object]]:
    incidents = run.incidents
    # A NaN often ends a run, after many spikes.
    shown = sorted(incidents, key=lambda each: each.kind != "non_finite")[:_INCIDENTS_SHOWN]
    for each in sorted(shown, key=lambda each: each.step):
        yield f"{each.kind} at step {each.step:,}", each.subject or "-"
    if more := len(incidents) - len(shown):
        yield f"and {more:,} more", "--json lists them all"


def _media_lines(reader: RunReader) -> Iterator[tuple[str, object]]:
    for name, index in sorted(reader.media_index().items()):
        yield (
            name,
            f"{index.kinds[-1]:<12} at step {index.steps[-1]:,} (items: {len(index.rows):,})",
        )


def _latest_point(reader: RunReader, name: str) -> str:
    steps, values = reader.series(name)
    if not len(steps):
        return "superseded"
    return f"{values[-1]:<12.6g} at step {steps[-1]:,} (points: {len(steps):,})"


def _export(options: argparse.Namespace) -> None:
    reader = open_reader(options.run)
    columns: Sequence[str]
    if options.kind:
        known = reader.tensor_names(options.kind)
        names = _chosen(options.names, known, f"name among the {options.kind}")
        columns = ("name", "step", *STATISTICS[options.kind])
        rows = _tensor_rows(reader, options.kind, names, options.superseded)
    elif options.layers:
        names = _chosen(options.names, reader.layer_names(), "parameter with layer norms")
        columns = ("name", "step", "gradient_norm")
        rows = _layer_rows(reader, names, options.superseded)
    else:
        names = _chosen(options.names, reader.series_names(), "series")
        columns = _SERIES_COLUMNS
        rows = _series_rows(reader, names, options.superseded)
    by_suffix = "jsonl" if options.output.lower().endswith(_JSON_SUFFIXES) else "csv"
    form = options.format or by_suffix
    write = _write_csv if form == "csv" else _write_json_lines
    parts = (
        reader.name,
        options.kind,
        options.layers and "layers",
        options.superseded and "superseded",
    )
    name = f"{'-'.join(filter(None, parts))}.{form}"
    with exporting(destination(options.output, name)) as stream:
        write(stream, columns, rows)


def _chosen(patterns: Sequence[str], known: Sequence[str], what: str) -> list[str]:
    names, exact = [] if patterns else list(known), set(known)
    for pattern in patterns:
        if pattern in exact:
            names.append(pattern)
        elif matches := [name for name in known if fnmatch.fnmatchcase(name, pattern)]:
            names += matches
        else:
            raise KeyError(unknown_name(what, pattern, known))
    return list(dict.fromkeys(names))


def _series_rows(reader: RunReader, names: Sequence[str], superseded: bool) -> Iterator[Row]:
    # The clock has the times of the steps that were kept, which superseded points did not share.
    clock = reader.clock(last=-1 if superseded else None)
    clock_steps, times = np.append(clock.steps, -1), np.append(clock.times, np.nan)
    epochs = np.append(clock.epochs, NO_EPOCH)
    for name in names:
        points = reader.series(name, superseded=superseded)
        own_times = None if superseded else reader.times(name, points.steps)
        for start in range(0, len(points.steps), _ROWS_AT_ONCE):
            steps, values = (column[start : start + _ROWS_AT_ONCE] for column in points)
            at = np.searchsorted(clock.steps, steps)
            at[clock_steps[at] != steps] = -1
            own = np.nan if own_times is None else own_times[start : start + _ROWS_AT_ONCE]
            # The user's own steps need not be the loop's.
            at[~np.isnan(np.broadcast_to(own, at.shape))] = -1
            whens = np.where(at < 0, own, times[at])
            columns = (column.tolist() for column in (steps, whens, epochs[at], values))
            for step, time, epoch, value in zip(*columns, strict=True):
                when = None if math.isnan(time) else time
                yield name, step, when, None if epoch == NO_EPOCH else epoch, value


def _tensor_rows(
    reader: RunReader, kind: Kind, names: Sequence[str], superseded: bool
) -> Iterator[Row]:
    tables = reader.each_tensor_stats(kind, names, superseded=superseded)
    for name, (steps, values) in zip(names, tables, strict=True):
        for step, statistics in zip(steps.tolist(), values.tolist(), strict=True):
            yield name, step, *statistics


def _layer_rows(reader: RunReader, names: Sequence[str], superseded: bool) -> Iterator[Row]:
    """In step order. A parameter without a gradient has no row, so NaN is the gradient's own."""
    wanted = set(names)
    for block in reader.layer_norms(superseded=superseded):
        columns = [column for column, name in enumerate(block.names) if name in wanted]
        for step, norms in zip(block.steps.tolist(), block.values[:, columns], strict=True):
            for column, norm in zip(columns, norms.tolist(), strict=True):
                if not norm < 0:
                    yield block.names[column], step, norm


def _write_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    print(*columns, sep=",", file=stream)
    # Always quoted, a name stays one cell even where a spreadsheet splits at semicolons or tabs.
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows((spreadsheet_text(str(name)), *numbers) for name, *numbers in rows)


def _write_json_lines(stream: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(dict(zip(columns, map(to_json, row), strict=True))), file=stream)


def _html(options: argparse.Namespace) -> None:
    asked = {"goal": options.goal, "group_by": options.group_by}
    reader = None if len(options.runs) > 1 or any(asked.values()) else _one_run(options.runs[0])
    page = Run(reader) if reader else compare(options.runs, **asked)
    output = options.output or (_beside(options.runs[0], ".html") if reader else "comparison.html")
    if (written := page.to_html(output)) != STANDARD_OUTPUT:
        print(written)


def _one_run(given: str) -> RunReader | None:
    """None for a pattern, and for a folder of run files or of several runs."""
    path = Path(given).expanduser()
    with contextlib.suppress(SeveralRunsError):
        reader = open_reader(path) if path.exists() else None
        if reader and (path.is_file() or reader.path.is_dir() or is_folder_file(reader.path)):
            return reader
    return None


def _serve(options: argparse.Namespace) -> None:
    from nbmonitor.server.command import serve

    request = Request(options.goal, tuple(dict.fromkeys(options.group_by)))
    address = {"host": options.host, "port": options.port}
    serve(options.path, **address, opens_browser=not options.no_browser, request=request)


def _import(options: argparse.Namespace) -> None:
    from nbmonitor.tfevents.conversion import convert

    reader = open_reader(options.logs)
    output = destination(options.output or _beside(options.logs, ".h5"), f"{reader.name}.h5")
    if output == STANDARD_OUTPUT:
        raise ValueError("A run file cannot go to standard output. Give -o a file or a folder.")
    convert(reader, output)
    print(output)


def _beside(given: str, suffix: str) -> Path:
    """A name next to a run file, or next to a log folder and never in it."""
    path = Path(given).expanduser()
    if path.is_file() and not (is_event_file(path.name) or is_folder_file(path)):
        return path.parent / f"{run_name(path)}{suffix}"
    folder = path.parent if path.is_file() else path
    folder = folder.resolve() if folder.name in ("", "..") else folder
    return folder.parent / f"{folder.name}{suffix}"
