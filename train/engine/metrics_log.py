"""Records each epoch's metrics: in the log, `metrics.csv`, `curves.png` and TensorBoard events."""

import logging
from importlib.util import find_spec

import pandas as pd
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from panda_kit.plots import write_plot
from train.engine import layout
from train.engine.records import History, MetricsRecord
from train.engine.run_directory import Run

logger = logging.getLogger(__name__)

METRICS_RECORD = "metrics"
# Plotting takes about a second, so after shorter epochs it waits until the network is trained.
MIN_PLOTTED_EPOCH_SECONDS = 30
PANEL_WIDTH_INCHES = 3.6
PANEL_HEIGHT_INCHES = 3.4
LEGEND_WIDTH_INCHES = 1.6


def report_epoch(run: Run, name: str, history: History) -> None:
    """Record the last epoch in the `history` of the network `name`."""
    row = history[-1]
    logger.info("  %s: %s", name, ", ".join(f"{key} {value:.4g}" for key, value in row.items()))
    write_metrics(run, name, history)
    if find_spec("tensorboard"):
        write_tensorboard_events(run, name, history)
    if row["seconds"] > MIN_PLOTTED_EPOCH_SECONDS:
        plot_curves(run)


def write_metrics(run: Run, name: str, history: History) -> None:
    """Store one network's history, and write the histories of all networks to `metrics.csv`."""
    histories = _read_histories(run) | {name: history}
    run.write_stage_record(METRICS_RECORD, MetricsRecord(histories=histories))
    rows = [{"network": network} | row for network, epochs in histories.items() for row in epochs]
    with run.write_result(layout.METRICS_FILE) as temporary_path:
        pd.DataFrame(rows).to_csv(temporary_path, index=False, float_format="%.5g")


def write_tensorboard_events(run: Run, name: str, history: History) -> None:
    """Append the last epoch to the event files of the network `name`."""
    from torch.utils.tensorboard import SummaryWriter

    scalars = dict(history[-1])
    epoch = scalars.pop("epoch")
    directory = run.output_directory / layout.TENSORBOARD_DIRECTORY / name
    # `purge_step` hides the events of an earlier training of this network from this epoch on.
    with SummaryWriter(directory, purge_step=epoch, filename_suffix=f".{epoch:05}") as writer:
        for tag, value in scalars.items():
            writer.add_scalar(tag, value, epoch)


def plot_curves(run: Run) -> None:
    """Write `curves.png`, with a panel for each metric and a line for each network."""
    tables = {name: pd.DataFrame(history) for name, history in _read_histories(run).items()}
    columns = pd.concat(tables).columns.drop(["epoch", "seconds"])
    colourmap = colormaps["tab10" if len(tables) <= 10 else "tab20"]
    path = run.output_directory / layout.CURVES_FILE
    width_inches = PANEL_WIDTH_INCHES * len(columns) + LEGEND_WIDTH_INCHES
    with write_plot(path, width_inches, PANEL_HEIGHT_INCHES, overwrite=True) as figure:
        for panel_number, column in enumerate(columns, start=1):
            axes = figure.add_subplot(1, len(columns), panel_number)
            for index, (name, table) in enumerate(tables.items()):
                if column in table:
                    colour = colourmap(index % colourmap.N)
                    axes.plot(table.epoch, table[column], ".-", color=colour, label=name)
            title = column.replace("held_out_", "held-out ").replace("_", " ")
            axes.set(xlabel="epoch", title=title)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")


def _read_histories(run: Run) -> dict[str, History]:
    record = run.read_stage_record(METRICS_RECORD, MetricsRecord)
    return record.histories if record else {}
