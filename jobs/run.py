"""`memeray run` as a Ray job: ray job submit -- python jobs/run.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
