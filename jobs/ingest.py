"""`memeray ingest` as a Ray job: ray job submit -- python jobs/ingest.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["ingest", *sys.argv[1:]])
