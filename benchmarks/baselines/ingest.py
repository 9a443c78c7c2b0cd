"""Pictures and text to Parquet shards, with Pillow and PyArrow, on a process for each core."""

import hashlib
import io
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
from common import start
from PIL import Image


def write_shard(file, rows):
    kept = []
    for row in rows:
        try:
            content = row.pop("file").read_bytes()
            picture = Image.open(io.BytesIO(content))
            picture.draft(None, (1, 1))
            picture.load()
        except OSError:
            continue
        kept.append(row | {"image": content, "sha256": hashlib.sha256(content).hexdigest()})
    pq.write_table(pa.Table.from_pylist(kept), file, compression="none", use_dictionary=False, write_statistics=False)


if __name__ == "__main__":
    arguments, rows = start()
    starts = range(0, len(rows), 256)
    with ProcessPoolExecutor() as pool:
        files = [arguments.out / f"{first}.parquet" for first in starts]
        list(pool.map(write_shard, files, [rows[first : first + 256] for first in starts]))
