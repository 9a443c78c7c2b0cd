"""`memeray evaluate` as a Ray job: ray job submit -- python jobs/evaluate.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
