"""`memeray explain` as a Ray job: ray job submit -- python jobs/explain.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["explain", *sys.argv[1:]])
