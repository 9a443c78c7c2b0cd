"""`memeray sweep` as a Ray job: ray job submit -- python jobs/sweep.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
