"""Writes hashes.json beside itself: TensorFlow's buckets for texts of every length, for numbers, and for crosses."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf

BUCKETS = 4_000_000_007
texts = ["".join(chr(33 + (at * at + 7 * length) % 90) for at in range(length)) for length in range(1, 140)]
numbers = [0, 7, -2, 12345, 2**40, -(2**63), 2**63 - 1]
words, ids, ages = [["a", "b"], ["São Paulo"], [], ["c"]], [[1, 2, 3], [2**40], [5], [0]], [17.0, 30.0, 64.9, 65.0]
buckets = tf.raw_ops.Bucketize(input=ages, boundaries=[18.0, 30.0, 65.0]).numpy().astype(np.int64)
crossed = [
    tf.ragged.constant(words),
    tf.ragged.constant(ids, tf.int64),
    tf.ragged.constant(buckets[:, None].tolist(), tf.int64),
]
cross = tf.sparse.cross_hashed([one.to_sparse() for one in crossed], BUCKETS)
rng = np.random.default_rng(0)
scores = rng.integers(0, 9, (20, 15)).astype("f4")
relevant = [sorted(rng.choice(15, rng.integers(1, 7), replace=False).tolist()) for _ in scores]
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    labels = tf.ragged.constant(relevant, tf.int64).to_sparse()
    _, update = tf.compat.v1.metrics.average_precision_at_k(labels, scores, 4)
    session.run(tf.compat.v1.local_variables_initializer())
    value = float(session.run(update))
result = {
    "made_with": f"TensorFlow {tf.__version__}",
    "text_buckets": tf.strings.to_hash_bucket_fast(texts, BUCKETS).numpy().tolist(),
    "number_buckets": tf.strings.to_hash_bucket_fast(tf.as_string(numbers), BUCKETS).numpy().tolist(),
    "age_buckets": buckets.tolist(),
    "cross": tf.RaggedTensor.from_sparse(cross).to_list(),
    "map_at_4": {"scores": scores.tolist(), "relevant": relevant, "value": value},
}
Path(__file__).with_suffix(".json").write_text(json.dumps(result) + "\n")
