"""examples/kafka_alerts.py, against a real broker."""

import runpy
from pathlib import Path

import numpy as np
from kafka_helpers import one_client
from stream_helpers import draw, eventful_stream


@one_client
def test_the_example_announces_a_new_topic(kafka, capsys):
    topic = kafka.topic()
    kafka.send(topic, np.concatenate([draw(5000, seed=0), eventful_stream()]))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/kafka_alerts.py"))
    example["watch"](topic, kafka.address, quiet_seconds=2)
    assert "new_cluster firing" in capsys.readouterr().out
