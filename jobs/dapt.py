"""`memeray dapt` as a Ray job: ray job submit -- python jobs/dapt.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["dapt", *sys.argv[1:]])
