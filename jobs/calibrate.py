"""`memeray calibrate` as a Ray job: ray job submit -- python jobs/calibrate.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["calibrate", *sys.argv[1:]])
