"""`streamgmm cluster`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamgmm.cli.group import Subgroup
from streamgmm.cli.shared import LocalPath

if TYPE_CHECKING:
    from streamgmm.pipeline.control import Operator


def _open(ctx: click.Context, param: click.Parameter, path: Path) -> "Operator":
    from streamgmm.pipeline.control import Operator

    return Operator(path)


state_argument = click.argument("operator", metavar="STATE", type=LocalPath(), callback=_open)
_id_argument = click.argument("cluster_id", metavar="ID", type=int)


@click.group(cls=Subgroup)
def cluster() -> None:
    """Name, mute or merge clusters.

    STATE is a state folder, whether or not its learner is running, or a model file. Each command returns
    once the change is on disk.

    \b
    Example:
      streamgmm cluster name streamgmm-state/embeddings 7 "refund requests"
    """


@cluster.command()
@state_argument
@_id_argument
@click.argument("text")
def name(operator: "Operator", cluster_id: int, text: str) -> None:
    """Name a cluster in records, alerts and reports. An empty TEXT takes the name away.

    \b
    Example:
      streamgmm cluster name streamgmm-state/embeddings 7 "refund requests"
    """
    click.echo(operator.name_cluster(cluster_id, text).summary)


@cluster.command()
@state_argument
@_id_argument
@click.option("--for", "duration", metavar="TIME", show_default="until unmuted", help="Such as 12h or 7d.")
def mute(operator: "Operator", cluster_id: int, duration: str | None) -> None:
    """Raise no notices for a cluster. Its rows count toward no burst, and records stay as they are.

    \b
    Example:
      streamgmm cluster mute streamgmm-state/embeddings 7 --for 7d
    """
    click.echo(operator.mute_cluster(cluster_id, duration).summary)


@cluster.command()
@state_argument
@_id_argument
def unmute(operator: "Operator", cluster_id: int) -> None:
    """End a cluster's mute.

    \b
    Example:
      streamgmm cluster unmute streamgmm-state/embeddings 7
    """
    click.echo(operator.unmute_cluster(cluster_id).summary)


@cluster.command()
@state_argument
@_id_argument
@click.argument("others", metavar="ID...", type=int, nargs=-1, required=True)
def merge(operator: "Operator", cluster_id: int, others: tuple[int, ...]) -> None:
    """Give clusters the first one's ID. They may lie far apart, and no row's anomaly score changes.

    \b
    Example:
      streamgmm cluster merge streamgmm-state/embeddings 7 12 40
    """
    click.echo(operator.merge_clusters(cluster_id, *others).summary)
