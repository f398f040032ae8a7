"""Live alerts from a Kafka topic of float32 vectors, inside your own service.

    streamgmm produce embeddings.parquet --topic TOPIC --partitions 1 --value-format float32
    python examples/kafka_alerts.py TOPIC [BROKER] [QUIET_SECONDS]

Its model lives in memory, so each run starts from the topic's first message. `streamgmm consume` runs the
same loop with checkpoints, and so loses and repeats nothing across a restart.
"""

import math
import sys
import time

import numpy as np
from kafka import KafkaConsumer

from streamgmm import StreamingGMM


def watch(topic, broker="localhost:9092", quiet_seconds=math.inf):
    gmm, last_message = StreamingGMM(), time.monotonic()
    with KafkaConsumer(topic, bootstrap_servers=broker, auto_offset_reset="earliest") as consumer:
        while time.monotonic() - last_message < float(quiet_seconds):
            polled = consumer.poll(timeout_ms=500, max_records=4096).values()
            if not (messages := [message for partition in polled for message in partition if message.value]):
                continue
            vectors = np.stack([np.frombuffer(message.value, "<f4") for message in messages])
            result = gmm.process(vectors, ids=[f"{m.partition}:{m.offset}" for m in messages])
            for alert in result.alerts:
                print(
                    f"{alert.kind} {alert.state}: {alert.summary}, such as {alert.examples[:3]}", flush=True
                )
            last_message = time.monotonic()


if __name__ == "__main__":
    watch(*sys.argv[1:])
