"""Pictures of a model: plots as matplotlib figures, and one HTML page."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamgmm.report.page import write_report
    from streamgmm.report.plots import plot_clusters, plot_convergence, plot_scores, plot_selection

__all__ = ["plot_clusters", "plot_convergence", "plot_scores", "plot_selection", "write_report"]


def __getattr__(name: str) -> Any:
    """Imported on first use: the page needs no matplotlib, and checking `--since` needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'page' if name == 'write_report' else 'plots'}"), name)


def __dir__() -> list[str]:
    return __all__
